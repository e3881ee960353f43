# yaml-language-server: $schema=../../schemas/campaign.schema.json
version: 1
name: llamacpp-slots
description: How many slots should llama.cpp have for four users at once? SmolLM2-135M, in Docker, on one CPU thread.

arms:
  slots:                          # slots-1, slots-2 and slots-4
    recipe: production.yaml
    matrix:
      vars.slots: [1, 2, 4]
  slim-image:                     # a smaller build that lacks a library, which shows only at its first request
    recipe: production.yaml
    set:
      image: sha256:9d93eef55db50ea04c3d4330e0b6f97124007e6960037faefdfb42c6deca8013
control: slots-1

preflight:
  checks: [smoke, streaming]

screen: {input_tokens: 48, output_tokens: 16, concurrency: 4, requests: 4, warmup: 0}
finalists: {by: throughput, top: 2}
headline:
  chat: {input_tokens: 48, output_tokens: 16, concurrency: [1, 4], requests: 8, warmup: 0}
repeats: {screen: 1, headline: 3}
