# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Run by scripts/demo, on CPU.
extends: smol.yaml
name: smol-variant
description: The same model with twice the batch size.
serves:
  primary:
    flags: {--cb-max-batch-tokens: 512}
