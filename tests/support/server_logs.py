"""The lines of a llama-server's life, written from llama.cpp's format strings. None of this was captured."""

from tests.support.logs import load_log

GPU = load_log([("CPU_Mapped", 30), ("CUDA0", 70)])
CPU = load_log([("CPU_Mapped", 100)], claim="0/5", kv="CPU", splits=1)

BANNER = "cmn  common_param: common_params_print_info: verbosity = 4 (adjust with the `-lv N` CLI arg)\n"
LOADING = "srv    load_model: loading model 'm.gguf'\n"
SLOTS = "srv    load_model: initializing, n_slots = 4, n_ctx_slot = 512, kv_unified = 'true'\n"
LOADED = "srv  llama_server: model loaded\n"
SLEEP = "srv  handle_sleep: server is entering sleeping state\n"
WAKE = "srv  handle_sleep: server is exiting sleeping state\n"
SHUTDOWN = "srv    operator(): operator(): cleaning up before exit...\n"


def listening(address="127.0.0.1:9931"):
    return f"srv  server_on_li: listening on http://{address}\n"


def started(load, address="127.0.0.1:9931"):
    return BANNER + LOADING + load + SLOTS + LOADED + listening(address)


def reloaded(load):
    return SLEEP + WAKE + LOADING + load + SLOTS


def request(
    prompt_ms=3.749, prompt_n=10, predicted_ms=4.784, predicted_n=2, prefix="slot print_timing: id  0 | task 7 | "
):
    return (
        f"{prefix}prompt eval time = {prompt_ms:10.2f} ms / {prompt_n:5} tokens (    0.37 ms per token)\n"
        f"{prefix}       eval time = {predicted_ms:10.2f} ms / {predicted_n:5} tokens (    2.39 ms per token)\n"
    )
