# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Not run: this file validates, but has never been started on a GPU.
extends: tp1.yaml
name: sglang-replicas
description: Two one-GPU serves behind one alias. From sglang-tp1, the first keeps running.
serves:
  replica: {like: primary, gpus: [1]}
routes:
  llm.primary: {serves: [primary, replica]}
