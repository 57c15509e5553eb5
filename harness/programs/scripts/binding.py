"""Drive llama-cpp-python with llama-cli's flags, so that the binding is checked in the same way as that program.

This runs in the Python that is verified, which may be as old as 3.8. It imports nothing of the harness.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from array import array
from itertools import islice
from pathlib import Path
from typing import Any

_WITH_VALUE = (
    *("-m", "-p", "-f", "-lv", "--ctx-size", "--n-predict, -n", "--temp", "--seed", "-ngl", "--device, -dev"),
    *("--tensor-split, -ts", "--split-mode, -sm", "--main-gpu, -mg", "--override-tensor, -ot", "--parallel"),
    *("--threads, -t", "--threads-batch", "--batch-size", "--ubatch-size", "--cache-type-k", "--cache-type-v"),
    *("--flash-attn, -fa", "--chat-template"),
)
_SWITCHES = (
    *("--help", "--version", "--list-devices", "--ids", "--no-bos", "--no-escape", "--conversation", "-kvu"),
    *("--no-display-prompt", "--no-mmap", "--mlock", "--no-kv-offload, -nkvo", "--ignore-eos"),
)
_NUMBERS = {
    "--ctx-size": "n_ctx",
    "--seed": "seed",
    "-ngl": "n_gpu_layers",
    "--main-gpu": "main_gpu",
    "--threads": "n_threads",
    "--threads-batch": "n_threads_batch",
    "--batch-size": "n_batch",
    "--ubatch-size": "n_ubatch",
}
_SPLIT_MODES = ("none", "layer", "row", "tensor")
_POINTER, _TEXT = ctypes.c_void_p, ctypes.c_char_p
_KEPT: list[object] = []
"""The arrays that llama.cpp has pointers to."""


def main() -> None:
    args = _parse(sys.argv[1:])
    sys.path[0] = os.environ["HARNESS_BINDING_SITE"]
    binding = importlib.import_module("llama_cpp")
    # The binding keeps its library to itself. The probe, and `_call`, find functions among the global ones.
    ctypes.CDLL(binding.llama_cpp._lib._name, ctypes.RTLD_GLOBAL)
    if "--help" in args:
        print(*(f"{each} on|off|auto" if "flash" in each else each for each in (*_WITH_VALUE, *_SWITCHES)), sep="\n")
    elif "--version" in args:
        commit = _call("ggml_commit", _TEXT).decode() if hasattr(ctypes.CDLL(None), "ggml_commit") else "unknown"
        print(f"version: {binding.__version__} (commit {commit})")
    elif "--list-devices" in args:
        binding.llama_backend_init()
        print("Available devices:")
        for name, device in _devices().items():
            described = _call("ggml_backend_dev_description", _TEXT, device).decode()
            print(f"  {name}: {described} (0 MiB, 0 MiB free)" if name != "CPU" else "")
    elif "--ids" in args:
        model = binding.Llama(args["-m"], vocab_only=True, verbose=False)
        print(model.tokenize(Path(args["-f"]).read_bytes(), add_bos=False, special=True))
    else:
        _answer(binding, args)


def _parse(words: list[str]) -> dict[str, str]:
    names = {flag: entry.split(", ")[0] for entry in (*_WITH_VALUE, *_SWITCHES) for flag in entry.split(", ")}
    takes_value = {entry.split(", ")[0] for entry in _WITH_VALUE}
    args, rest = {}, iter(words)
    for word in rest:
        if word not in names:
            sys.exit(f"error: invalid argument: {word}")
        args[names[word]] = next(rest, "") if names[word] in takes_value else ""
    return args


def _call(name: str, result: Any, *args: Any) -> Any:
    function = getattr(ctypes.CDLL(None), name)
    function.restype = result
    return function(*args)


def _devices() -> dict[str, ctypes.c_void_p]:
    numbers = map(ctypes.c_size_t, range(_call("ggml_backend_dev_count", ctypes.c_size_t)))
    devices = [_POINTER(_call("ggml_backend_dev_get", _POINTER, number)) for number in numbers]
    return {_call("ggml_backend_dev_name", _TEXT, device).decode(): device for device in devices}


def _device(name: str) -> ctypes.c_void_p:
    return _devices().get(name) or sys.exit(f'error while handling argument "-dev": invalid device: {name}')


def _array(pointers: list[Any]) -> int:
    """Return the address of an array that ends in null pointers."""
    _KEPT.extend([pointers, (_POINTER * (len(pointers) + 2))(*(ctypes.cast(each, _POINTER) for each in pointers))])
    return ctypes.addressof(_KEPT[-1])  # type: ignore[arg-type]


def _change_defaults(binding: Any, name: str, changes: dict[str, Any]) -> None:
    """Set parameters of llama.cpp that `Llama` has no argument for."""
    original = getattr(binding.llama_cpp, name)

    def changed() -> Any:
        params = original()
        for key, value in changes.items():
            setattr(params, key, value)
        return params

    setattr(binding.llama_cpp, name, changed)


def _placing(args: dict[str, str]) -> dict[str, Any]:
    changes = {}
    if "--device" in args:
        changes["devices"] = _array([_device(name) for name in args["--device"].split(",") if name != "none"])
    if "--override-tensor" in args:
        pointers: list[Any] = []
        for pattern, _, name in (each.rpartition("=") for each in args["--override-tensor"].split(",")):
            pointers += [_TEXT(pattern.encode()), _call("ggml_backend_dev_buffer_type", _POINTER, _device(name))]
        changes["tensor_buft_overrides"] = _array(pointers)
    return changes


def _keywords(binding: Any, args: dict[str, str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {key: int(args[flag]) for flag, key in _NUMBERS.items() if flag in args}
    for side in "kv":
        if kind := args.get(f"--cache-type-{side}"):
            keywords[f"type_{side}"] = getattr(binding, f"GGML_TYPE_{kind.upper()}")
    if "--tensor-split" in args:
        keywords["tensor_split"] = [float(share) for share in args["--tensor-split"].split(",")]
    return {
        **keywords,
        "split_mode": _SPLIT_MODES.index(args.get("--split-mode", "layer")),
        "flash_attn": args.get("--flash-attn") == "on",
        "offload_kqv": "--no-kv-offload" not in args,
        "use_mmap": "--no-mmap" not in args,
        "use_mlock": "--mlock" in args,
    }


def _reply(model: Any, args: dict[str, str]) -> Any:
    settings = {"max_tokens": int(args["--n-predict"]), "temperature": 0}
    if "--chat-template" in args:
        formats = importlib.import_module("llama_cpp.llama_chat_format")
        formatter = formats.Jinja2ChatFormatter(args["--chat-template"], eos_token="\0", bos_token="")
        model.chat_handler = formatter.to_chat_handler()
    said = model.create_chat_completion([{"role": "user", "content": args["-p"]}], **settings)
    return said["choices"][0]["message"]["content"]


def _decode_plan(binding: Any, model: Any, folder: Path) -> None:
    """Take the place of a probe that is not there, with the files of native/probe.c. No operation can be seen."""
    first, *words = model.tokenize((folder / "text").read_bytes())
    numbers, tokens, logits = map(int, (folder / "plan").read_text().split()), array("i"), bytearray()
    for count in numbers:
        batch = binding.llama_batch_init(count, 0, 1)
        batch.n_tokens, _ = count, next(numbers)
        for index in range(count):
            place, batch.seq_id[index][0], batch.pos[index], batch.logits[index] = islice(numbers, 4)
            tokens.append(words[(place - 1) % len(words)] if place else first)
            batch.token[index], batch.n_seq_id[index] = tokens[-1], 1
        if binding.llama_decode(model.ctx, batch):
            sys.exit(75)
        for index in filter(batch.logits.__getitem__, range(count)):
            logits += ctypes.string_at(binding.llama_get_logits_ith(model.ctx, index), 4 * model.n_vocab())
    written = {"logits": logits, "tokens": tokens, "backends": b"", "nodes": b"", "done": b"%d" % model.n_vocab()}
    for name, data in written.items():
        (folder / name).write_bytes(data)  # type: ignore[arg-type]
    os._exit(0)


def _answer(binding: Any, args: dict[str, str]) -> None:
    binding.llama_backend_init()
    _change_defaults(binding, "llama_model_default_params", _placing(args))
    sequences = {"n_seq_max": int(args.get("--parallel", 1)), "kv_unified": "-kvu" in args}
    _change_defaults(binding, "llama_context_default_params", sequences)
    model = binding.Llama(args["-m"], verbose=True, **_keywords(binding, args))
    print(f"system_info: {binding.llama_print_system_info().decode()}", file=sys.stderr)
    # The probe takes over at this call, which the binding would not let it see.
    if folder := os.environ.get("HARNESS_PROBE_FOLDER"):
        _call("llama_decode", ctypes.c_int, _POINTER(model.ctx), binding.llama_batch_init(1, 0, 1))
        _decode_plan(binding, model, Path(folder))
    print(f"{_reply(model, args)}\n> ", end="", flush=True)
    sys.stdin.readline()  # the harness examines the process meanwhile
    model.close()


if __name__ == "__main__":
    main()
