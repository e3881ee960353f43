# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Not run: this file validates, but has never been started on a GPU.
extends: tp1.yaml
name: sglang-speculative-control
description: All that sglang-speculative has but the drafter, including the state cache that it needs.
serves:
  primary:
    flags: {--mamba-radix-cache-strategy: extra_buffer}
