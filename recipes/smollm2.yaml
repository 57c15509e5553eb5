# From the hub's safetensors to a checked llama-server. docs/how-to/check-a-server.md walks through it.
source: default
backend: cpu
model:
  hf: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  quantize: Q4_K_M
run:
  prompt: What is the capital of France?
expect:
  reply: Paris
server:
  held_out:
    path: sets/smollm2.jsonl
    match: contains
    tokens: 24
    expected: 0.9
