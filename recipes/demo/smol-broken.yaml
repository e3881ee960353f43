# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Run by scripts/demo, on CPU, to show a rollback.
extends: smol.yaml
name: smol-broken
description: Fails at start-up, since there is no such dtype.
serves:
  primary:
    flags: {--dtype: float33}
