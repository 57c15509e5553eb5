"""Hold a GGUF to the weights that it was made from."""
