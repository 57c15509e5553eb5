"""Advice in the words of the program that wrote a log. A hint names a setting by a placeholder, such as {context}.

A sentence is left out if the program lacks a setting that it names, or if the log shows that the setting cannot help.
"""

import re
from typing import Literal, NamedTuple

Program = Literal["harness", "llama.cpp", "llama-cpp-python", "Ollama", "KoboldCpp"]

_SIGNS: dict[Program, str] = {
    "Ollama": r"source=\w+\.go:\d|ollama\[\d+\]|llama runner|[Oo]llama (?:runner|serve|run)\b|\.ollama[/\\]models"
    r"|model runner has|model requires more system memory",
    "KoboldCpp": r"(?i:koboldcpp)|gpttype_load_model",
    "llama-cpp-python": r"llama_cpp[/\\.]|llama.cpp.python|chat formats from metadata|Using (?:gguf|fallback) chat"
    r"|Model metadata: \{|Llama\.generate: |Failed to load model from file|Failed to create llama_context"
    r"|ValueError: Requested tokens",
}
_REINSTALL = "pip install --force-reinstall --no-cache-dir llama-cpp-python"
_VARIANTS = (
    "GGML_NATIVE=OFF, GGML_BACKEND_DL=ON and GGML_CPU_ALL_VARIANTS=ON. GGML_NATIVE=OFF alone leaves GGML_AVX, "
    "GGML_AVX2, GGML_BMI2, GGML_F16C and GGML_FMA on"
)
_SENTENCE_END = re.compile(r"(?<=\.) ")
_CONDITIONS = dict.fromkeys(("if_host", "if_device", "if_forced_off"), "")
"""Placeholders that only decide whether their sentence is said."""
_OF_LLAMA_SERVER = {
    "prompt_cache": "--cache-ram",
    "checkpoints": "--ctx-checkpoints",
    "free_margin": "--fit-target",
    "image_tokens": "--image-max-tokens",
    "projector_on_host": "--no-mmproj-offload",
}
_FLAGS = {
    **_OF_LLAMA_SERVER,
    "cache_type": "-ctv",
    "any_cpu": f"Build on this host, or with {_VARIANTS}",
    "no_projector": "run without a projector: remove --mmproj, and with -hf add --no-mmproj",
    "override": "with --override-kv KEY=TYPE:VALUE",
    "by_layers": "-sm layer",
    "overrides": "-ot, --cpu-moe, or those that --fit chose",
    "context": "-c",
    "layers": "-ngl",
    "all_layers": "-ngl 99",
    "micro_batch": "-ub",
    "small_cache": "-ctk q8_0 -ctv q8_0",
    "flash_attention": "-fa",
    "split": "-ts",
    "verbose": "-lv 4 (-v for llama-bench and older builds)",
    "update": "Update llama.cpp",
    "gpu_build": "Use a build for your GPU, such as one made with -DGGML_CUDA=ON or -DGGML_VULKAN=ON",
    "no_devices": "Look for `-dev none`, `-ngl 0` or `-sm none` among the arguments and in /etc/llama.cpp/config.ini",
}
_NO_SERVER = dict.fromkeys(_OF_LLAMA_SERVER)
_WORDS: dict[Program, dict[str, str | None]] = {
    "llama.cpp": {},
    "harness": {
        "any_cpu": f"Use `build.backends: [cpu-variants]`, as the `portable` recipe does. That sets {_VARIANTS}",
        "cache_type": "run.cache_type_v",
        "context": "run.context",
        "layers": "run.gpu_layers",
        "all_layers": "run.gpu_layers to all",
        "micro_batch": "run.micro_batch",
        "small_cache": "run.cache_type_k and run.cache_type_v",
        "flash_attention": "run.flash_attention",
        "split": "run.tensor_split",
        "update": "Pin a newer llama.cpp",
    },
    "llama-cpp-python": {
        **_NO_SERVER,
        "cache_type": "type_v",
        "any_cpu": f"Build it on this host, with {_REINSTALL} --no-binary llama-cpp-python",
        "no_projector": "run without a chat handler for images",
        "override": "in kv_overrides",
        "by_layers": "split_mode=1",
        "overrides": "if your program sets any",
        "context": "n_ctx",
        "layers": "n_gpu_layers",
        "all_layers": "n_gpu_layers=-1",
        "micro_batch": "n_ubatch",
        "small_cache": "type_k and type_v",
        "flash_attention": "flash_attn",
        "split": "tensor_split",
        "verbose": "verbose=True",
        "update": "Update llama-cpp-python",
        "gpu_build": f'Build it again for your GPU, as with CMAKE_ARGS="-DGGML_CUDA=on" {_REINSTALL}',
        "no_devices": "Pass n_gpu_layers=-1, since the default is 0",
    },
    "Ollama": {
        **_NO_SERVER,
        "cache_type": "OLLAMA_KV_CACHE_TYPE",
        "any_cpu": "Update Ollama. In a virtual machine, pass the host's CPU features through",
        "no_projector": "pull the model again",
        "override": "in the GGUF itself",
        "overrides": "if your program sets any",
        "context": "num_ctx",
        "layers": "num_gpu",
        "all_layers": "num_gpu to 99, or free enough memory for Ollama to choose all layers",
        "micro_batch": "num_batch",
        "small_cache": "OLLAMA_KV_CACHE_TYPE=q8_0",
        "flash_attention": "OLLAMA_FLASH_ATTENTION",
        "split": "OLLAMA_SCHED_SPREAD",
        "verbose": "OLLAMA_DEBUG=1",
        "update": "Update Ollama",
        "gpu_build": "Check the GPU's driver, and restart Ollama with OLLAMA_DEBUG=1 to see why it found no GPU",
        "no_devices": "Check num_gpu, and that the GPU has free memory",
    },
    "KoboldCpp": {
        **_NO_SERVER,
        "projector_on_host": "--mmprojcpu",
        "cache_type": "--quantkv",
        "any_cpu": "Start it with --noavx2 or --failsafe",
        "no_projector": "run without --mmproj",
        "override": "with --overridekv",
        "overrides": "--overridetensors, --moecpu",
        "context": "--contextsize",
        "layers": "--gpulayers",
        "all_layers": "--gpulayers 99",
        "micro_batch": "the batch size",
        "small_cache": "--quantkv",
        "split": "--tensor_split",
        "verbose": "--debugmode",
        "update": "Update KoboldCpp",
        "gpu_build": "Start it with --usecuda or --usevulkan",
        "no_devices": "Set --gpulayers",
    },
}


def program_in(text: str) -> Program:
    """Return the program that wrote a foreign log, given a part of that log."""
    return next((program for program, sign in _SIGNS.items() if re.search(sign, text)), "llama.cpp")


class Shown(NamedTuple):
    """What a log shows that bears on advice."""

    moot: frozenset[str] = frozenset(("if_host", "if_forced_off", "more_layers", "projector_on_host"))
    """The placeholders whose sentences are left out."""
    memory: str = "memory"
    """Whose memory ran out, in words."""


NOTHING_SHOWN = Shown()


def only(condition: str, *sentences: str) -> str:
    return " ".join(f"{{{condition}}}{each}" for each in sentences)


def worded(hint: str, program: Program, shown: Shown = NOTHING_SHOWN) -> str:
    words = _CONDITIONS | _FLAGS | _WORDS[program]
    words["more_layers"] = words["layers"]
    left_out = [f"{{{name}}}" for name, word in words.items() if word is None or name in shown.moot]
    said = (each for each in _SENTENCE_END.split(hint) if not any(name in each for name in left_out))
    return " ".join(said).format_map(words)
