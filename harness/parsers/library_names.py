"""Which shared libraries belong to llama.cpp."""

import re


def is_llama_library(name: str) -> bool:
    return bool(re.match(r"lib(llama|ggml|mtmd|llava)", name))


def is_gpu_backend(name: str) -> bool:
    return bool(re.match(r"libggml-(?!base|cpu|blas|amx|zendnn|rpc)[a-z]", name))
