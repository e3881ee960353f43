# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Not run: this file validates, but has never been started on a GPU.
extends: base.yaml
name: vllm-mtp
description: Two speculative tokens a step, from the model's own MTP head.
serves:
  primary:
    flags:
      --speculative-config: {method: mtp, num_speculative_tokens: 2}
