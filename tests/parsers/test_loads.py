"""Placement from a bare log, in each era. Every line is written from llama.cpp's format strings; none was captured."""

import pytest

from tests.support.logs import explained, load_log

FULL = load_log([("CPU_Mapped", 30), ("CUDA0", 70)])
PARTIAL = load_log([("CPU_Mapped", 50), ("CUDA0", 50)], claim="3/5", kv="CPU")
NONE = load_log([("CPU_Mapped", 100)], kv="CPU", splits=1)
DRY_RUN = load_log([("CPU", 0), ("CUDA0", 0)])
START = FULL.splitlines(keepends=True)[0]
VOCABULARY = START + "llama_model_load: vocab only - skipping tensors\n"
DRAFT = "srv    load_model: loading draft model 'small.gguf'\n"
SERVER = "srv    load_model: loading model 'm.gguf'\n"
OUT_OF_MEMORY = START + "llama_model_load: error loading model: unable to allocate CUDA0 buffer\n"


def lines(prefix, *messages):
    return "".join(f"{prefix}{message}\n" for message in messages)


def may_2023(layers, *output):
    offloading = (f"[cublas] offloading {each} to GPU" for each in (f"{layers} layers", *output))
    messages = ("n_layer    = 60", "mem required  = 900.00 MB (+ 3124.00 MB per state)", *offloading)
    return lines("llama_model_load_internal: ", *messages, "[cublas] total VRAM used: 17000 MB")


def late_2023(claim, card="NVIDIA A10", host="mem required "):
    messages = (f"{host} =   85.00 MB", f"offloaded {claim} layers to GPU", "VRAM used: 7000 MB")
    return f"ggml_init_cublas: found 1 CUDA devices:\n  Device 0: {card}\n" + lines("llm_load_tensors: ", *messages)


def of_2024(claim, buffers, *before, splits=None):
    sizes = (f"{name:>10} buffer size = {size:8.2f} MiB" for name, size in buffers.items())
    context = ("n_ctx      = 512", *([f"graph splits = {splits}"] if splits else []))
    loading = lines("llm_load_tensors: ", f"offloaded {claim} layers to GPU", *sizes)
    return lines("", *before) + loading + lines("llama_new_context_with_model: ", *context)


def ollama(claim, **sizes):
    weights = (f'"model weights" device={name} size="{size} GiB"' for name, size in sizes.items())
    messages = ('"starting ollama engine"', *weights, f'"offloaded {claim} layers to GPU"')
    return lines("time=2026-01-02T03:04:05.678Z level=INFO source=device.go:1 msg=", *messages)


METAL_2023 = (
    "llm_load_tensors: mem required  = 4000.00 MB\n"
    "ggml_metal_add_buffer: allocated 'data            ' buffer, size =  4000.50 MB, ( 4001.00 / 10000.00)\n"
)
SHAPE = ("llm_load_print_meta: n_vocab          = 32000", "llm_load_print_meta: n_embd           = 2048")
FORK_OVERRIDE = "Tensor blk.3.ffn_up_exps.weight buffer type overriden to CPU"
LATE_2024 = of_2024("33/33", {"CPU_Mapped model": 900, "CUDA0 model": 4000})


def gemma(host, **options):
    return load_log(
        [("CPU_Mapped", host), ("CUDA0", 2400)], claim="31/31", extra=["print_info: arch = gemma4"], **options
    )


@pytest.mark.parametrize(
    ("log", "placement", "backend"),
    [
        pytest.param(may_2023(60, "output layer"), "full", "cuda", id="May 2023"),
        pytest.param(may_2023(60), "partial", "cuda", id="May 2023, output on the host"),
        pytest.param(may_2023(0), "none", "cpu", id="May 2023, no layers"),
        pytest.param(late_2023("43/43"), "full", "cuda", id="2023"),
        pytest.param(late_2023("43/43", "AMD Radeon RX 6800"), "full", "hip", id="2023, HIP says CUDA"),
        pytest.param(late_2023("20/43", host="system memory used"), "partial", "cuda", id="2023, partial"),
        pytest.param(late_2023("0/43"), "none", "cpu", id="2023, only scratch in VRAM"),
        pytest.param("llm_load_tensors: system memory used  = 4000.00 MiB\n", "none", "cpu", id="2023, CPU"),
        pytest.param(METAL_2023, "full", "metal", id="2023, Metal"),
        pytest.param(of_2024("33/33", {"CPU": 70, "Metal": 4000}), "full", "metal", id="2024, Metal"),
        pytest.param(of_2024("33/33", {"ROCm0": 4000, "CPU": 70}), "full", "hip", id="2024, HIP"),
        pytest.param(of_2024("33/33", {"CPU": 70, "CUDA_Split": 4000, "CUDA0": 1}), "full", "cuda", id="2024, rows"),
        pytest.param(of_2024("32/33", {"CPU": 4000, "SYCL0": 3800}), "partial", "sycl", id="2024, partial"),
        pytest.param(of_2024("33/33", {"CPU": 4000}), "none", "cpu", id="2024, a false claim"),
        pytest.param(of_2024("33/33", {"CPU": 900, "CUDA0": 4000}, FORK_OVERRIDE), "partial", "cuda", id="fork"),
        pytest.param(
            of_2024("33/33", {"CPU": 900, "CUDA0": 4000}, *SHAPE, splits=20), "partial", "cuda", id="fork, quiet"
        ),
        pytest.param(of_2024("33/33", {"CPU": 3000, "CUDA0": 4000}, splits=50), "partial", "cuda", id="fork, no shape"),
        pytest.param(
            of_2024("33/33", {"CPU": 900, "CUDA0": 4000}, splits=50), "unknown", "cuda", id="fork, small share"
        ),
        pytest.param(of_2024("33/33", {"CPU": 900, "CUDA0": 4000}, *SHAPE), "partial", "cuda", id="fork, no splits"),
        pytest.param(LATE_2024, "unknown", "cuda", id="late 2024 moves single tensors"),
        pytest.param(gemma(15000, splits=62), "partial", "cuda", id="large inputs, experts on the host"),
        pytest.param(gemma(15000, splits=4), "unknown", "cuda", id="large inputs, few splits"),
        pytest.param(gemma(15000, splits=62, kv="CPU"), "unknown", "cuda", id="large inputs, KV cache on the host"),
        pytest.param(gemma(2000, splits=62), "unknown", "cuda", id="large inputs, most bytes on the device"),
        pytest.param(ollama("37/37", CUDA0=4.5, CPU=0.3), "full", "cuda", id="Ollama"),
        pytest.param(ollama("20/37", ROCm0=2.5, CPU=2.3), "partial", "hip", id="Ollama, partial"),
        pytest.param(ollama("0/37", CPU=4.8), "none", "cpu", id="Ollama, CPU"),
        pytest.param(load_log([("CUDA_Host", 100)], kv="CPU"), "none", "cpu", id="pinned memory"),
        pytest.param(load_log([("CPU", 900), ("CUDA0", 70)], splits=50), "partial", "cuda", id="experts on the host"),
        pytest.param(load_log([("CPU", 30), ("CUDA0", 70)], splits=None), "unknown", "cuda", id="nothing tells"),
    ],
)
def test_eras(log, placement, backend):
    found = explained(log)
    assert (found.offload.placement, found.offload.backend, found.failure) == (placement, backend, None)


@pytest.mark.parametrize(
    ("loads", "placement", "failure"),
    [
        pytest.param((FULL, PARTIAL), "partial", None, id="full, then partial"),
        pytest.param((NONE, FULL), "full", None, id="none, then full"),
        pytest.param((DRY_RUN, DRY_RUN, NONE), "none", None, id="dry runs first"),
        pytest.param((DRY_RUN,), "unknown", None, id="only a dry run"),
        pytest.param((FULL, START), "unknown", None, id="the last load is cut"),
        pytest.param((PARTIAL, VOCABULARY), "partial", None, id="a vocabulary is no load"),
        pytest.param((PARTIAL, DRAFT, FULL), "partial", None, id="a draft model is not the model"),
        pytest.param((PARTIAL, DRAFT, DRY_RUN, FULL), "partial", None, id="nor after its dry run"),
        pytest.param((FULL, DRAFT, FULL, NONE), "none", None, id="a load after a draft"),
        pytest.param((FULL, DRAFT, OUT_OF_MEMORY, SERVER, NONE), "none", None, id="a restart after a failed draft"),
        pytest.param((OUT_OF_MEMORY, PARTIAL), "partial", None, id="a retry worked"),
        pytest.param((FULL, OUT_OF_MEMORY), "unknown", "allocation", id="the last load failed"),
    ],
)
def test_the_last_real_load_counts(loads, placement, failure):
    found = explained("".join(loads))
    assert (found.offload.placement, found.failure and found.failure.class_) == (placement, failure)


def test_the_layouts_that_ollama_tries_do_not_count():
    start, *load = ollama("37/37", CUDA0=4.5, CPU=0.3).splitlines(keepends=True)
    tried = 'level=DEBUG source=device.go:1 msg="model weights" device=CPU size="4.8 GiB"\n'
    assert explained("".join([start, tried, tried, *load])).offload.placement == "full"


def test_a_partial_load_without_its_claim_is_not_full():
    assert explained(PARTIAL.partition("layers to GPU\n")[2]).offload.placement == "unknown"
    assert explained(FULL.partition("layers to GPU\n")[2]).offload.placement == "full"


@pytest.mark.parametrize("buffer", ["CPU", "CUDA0"])
@pytest.mark.parametrize("end", ["", "\n", "[...]\n", "...\n```\n", "llm_load_tensors:      CUDA1 buf"])
def test_only_a_known_line_closes_the_list_of_buffers(buffer, end):
    cut = of_2024("33/33", {buffer: 400}).partition("llama_new")[0] + end
    assert explained(cut).offload.placement == "unknown"


@pytest.mark.parametrize(
    "line",
    [
        "." * 40,
        "llama_context: constructing llama_context",
        "llama_init_from_model: n_ctx         = 512",
        "llama_new_context_with_model: KV self size  =   64.00 MiB",
        "llama_context:        CPU compute buffer size =     9.00 MiB",
        "main: model loaded",
        "Killed",
    ],
)
def test_a_known_line_closes_the_list_of_buffers(line):
    cut = of_2024("33/33", {"CPU": 400}).partition("llama_new")[0]
    assert explained(cut + line + "\n").offload.placement == "none"


def test_a_log_that_ends_before_the_kv_cache_does_not_meet_full():
    cut = of_2024("33/33", {"CPU": 70, "CUDA0": 4000})
    found = explained(cut, expect="full")
    assert (found.offload.placement, found.verdict) == ("full", "inconclusive")
    assert explained(cut).verdict == "pass"
    assert explained(cut, expect="full", overrides=["expect.host_kv_cache=true"]).verdict == "pass"


@pytest.mark.parametrize(
    "log",
    [of_2024("13/13", {"CPU": 20, "CUDA0": 40}, splits=2), late_2023("43/43"), ollama("37/37", CUDA0=4.5, CPU=0.3)],
    ids=["a model without one", "2023", "Ollama"],
)
def test_a_kv_cache_that_has_no_line_is_not_missed(log):
    assert explained(log, expect="full").verdict == "pass"


def test_a_log_that_ends_inside_the_number_of_splits_is_not_full():
    log = load_log([("CPU", 900), ("CUDA0", 70)], splits=None) + "llama_context: graph splits = 26\n"
    assert explained(log).offload.placement == "partial"
    assert explained(log.removesuffix("6\n")).offload.placement == "unknown"


@pytest.mark.parametrize("log", [FULL, late_2023("43/43"), of_2024("33/33", {"CPU": 70, "CUDA0": 4000})])
def test_the_start_of_a_full_load_is_not_none(log):
    whole = log.splitlines(keepends=True)
    assert {explained("".join(whole[:at])).offload.placement for at in range(len(whole) + 1)} == {"unknown", "full"}
