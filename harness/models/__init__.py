"""GGUF headers, model identity, download, conversion and the canary."""
