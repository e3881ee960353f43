# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Not run: this file validates, but has never been started on a GPU.
extends: speculative.yaml
name: sglang-speculative-compile
description: torch.compile on. It can be slower, so measure it against sglang-speculative.
serves:
  primary:
    flags: {--enable-torch-compile: true, --torch-compile-max-bs: 8}
    ready: {timeout: 70m}
