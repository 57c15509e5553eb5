# A scheduled pipeline is the nightly. One started by hand with PIN set ends in the release gate.
# `llama-harness matrix FILE --emit gitlab-workflow` writes this file for any repository.
workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"

variables:
  LLAMA_HARNESS_PACKAGE: "."
  MATRIX: ""

stages: [plan, cells]

plan:
  stage: plan
  image: python:3.12
  script:
    - python3 -m pip install --quiet "$LLAMA_HARNESS_PACKAGE"
    - llama-harness matrix --emit gitlab --pin="$PIN" -- "$MATRIX" > cells.yml
  artifacts:
    paths: [cells.yml]

cells:
  stage: cells
  trigger:
    include:
      - {artifact: cells.yml, job: plan}
    strategy: depend
