# A CPU build to ship. It holds a variant of the CPU backend for each kind of processor, and picks one when it starts.
source: default
backend: cpu
build:
  targets: [llama-cli, llama-server]
  backends: [cpu-variants]
  options:
    GGML_OPENMP: OFF    # no libgomp; ggml uses its own threads
    LLAMA_OPENSSL: OFF  # no libssl, and so no HTTPS
expect:
  libraries: []
