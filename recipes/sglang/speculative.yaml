# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Not run: this file validates, but has never been started on a GPU.
extends: speculative-control.yaml
name: sglang-speculative
description: Speculative decoding with the model's own MTP head, and torch.compile off.
serves:
  primary:
    flags:
      --speculative-algorithm: EAGLE
      --speculative-num-steps: 3
      --speculative-eagle-topk: 1
      --speculative-num-draft-tokens: 4
