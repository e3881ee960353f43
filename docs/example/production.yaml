# yaml-language-server: $schema=../../schemas/recipe.schema.json
version: 1
name: production
description: SmolLM2-135M on llama.cpp, on one CPU thread, behind the built-in router.
vars:
  slots: 1
serves:
  primary:
    engine: llamacpp
    # A local build with llama-server on its PATH. On your host, put your own image here and run `recipe pin`.
    image: sha256:3eb83562810ee2bc496d23f6904c21ec31205b7865c694d02284bf90339b7000
    served_as: smol
    port: 8000
    volumes:
      - models:/models:ro
    command: llama-server
    flags:
      --model: /models/smol-q8.gguf
      --alias: ${{ served_as }}
      --host: ${{ host }}
      --port: ${{ port }}
      --parallel: ${{ vars.slots }}
      --ctx-size: 2048
      --threads: 1
      --metrics: true
    expect:
      concurrency: ${{ vars.slots }}
routes:
  llm: {serves: [primary]}
router:
  kind: builtin
  url: http://127.0.0.1:8080
