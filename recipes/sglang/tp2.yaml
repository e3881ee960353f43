# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Not run: this file validates, but has never been started on a GPU.
extends: tp1.yaml
name: sglang-tp2
description: One serve across two GPUs. Compare it with sglang-replicas.
serves:
  primary:
    gpus: [0, 1]
    flags: {--tp-size: 2}
# Tensor parallelism can damage structured output while throughput looks fine, so no route moves before preflight passes.
preflight: {gate: true}
