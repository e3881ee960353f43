# yaml-language-server: $schema=../../schemas/recipe.schema.json
# Not run: this file validates, but has never been started on a GPU.
# If SGLang still takes its symmetric-memory path, patch logits_processor.py with `anvil-serving recipe patch`.
# No patch is shipped, since its hashes must come from the image.
extends: tp2.yaml
name: sglang-tp2-wsl2
description: TP2 on plain NCCL, for hosts with no peer-to-peer access between GPUs.
serves:
  primary:
    flags: {--disable-custom-all-reduce: true}
    environment: {NCCL_P2P_DISABLE: 1}
