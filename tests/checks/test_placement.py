"""Placement where the model's tensor table is at hand, for hardware and commits that the real tests do not reach."""

import pytest

from harness import load_recipe
from harness.checks.ending import judge_death
from harness.checks.placement.expectations import judge_expectations
from harness.checks.placement.from_log import offload_from_log
from harness.features.run.checks import check_operations, check_run
from harness.schema.observation import Observation, TensorTable
from harness.schema.recipe import Expectations
from tests.support.evidence import InMemory
from tests.support.logs import MIB, facts_of, load_log

BLOCKS = {f"blk.{block}.ffn_up.weight": 10 * MIB for block in range(4)}
TIED = {"token_embd.weight": 30 * MIB, **BLOCKS}
MEMBERS = [f"llama_prepare_model_devices: - device {n}: CUDA{n} (NVIDIA L4)" for n in (0, 1)]
PLAIN = TIED | {"output.weight": 30 * MIB}
GEMMA = TIED | {"per_layer_token_embd.weight": 200 * MIB}


def place(sizes, weights, **options):
    return offload_from_log(facts_of(load_log(weights, **options), "text"), TensorTable(blocks=4, sizes=sizes))


@pytest.mark.parametrize(
    ("sizes", "weights", "options", "placement", "placed"),
    [
        pytest.param(PLAIN, [("CPU_Mapped", 30), ("CUDA0", 70)], {}, "full", 5, id="plain"),
        pytest.param(PLAIN, [("CUDA_Host", 30), ("CUDA0", 70)], {}, "full", 5, id="pinned inputs"),
        pytest.param(PLAIN, [("CUDA_Host", 100)], {}, "none", 0, id="pinned memory is the host"),
        pytest.param(PLAIN, [("CPU_Mapped", 30), ("CUDA0", 20), ("CUDA1", 50)], {}, "full", 5, id="two cards"),
        pytest.param(PLAIN, [("CPU_Mapped", 30), ("Meta()", 35)], {"extra": MEMBERS}, "full", 5, id="tensor parallel"),
        pytest.param(PLAIN, [("CPU_Mapped", 30), ("Meta()", 35)], {}, "unknown", None, id="members cut off"),
        pytest.param(TIED, [("CPU_Mapped", 30), ("CUDA0", 70)], {}, "full", 5, id="tied"),
        pytest.param(TIED, [("CPU_Mapped", 30), ("CUDA0", 40)], {}, "partial", None, id="tied output fell back"),
        pytest.param(GEMMA, [("CPU_Mapped", 230), ("CUDA0", 70)], {}, "full", 5, id="per-layer embeddings"),
        pytest.param(GEMMA, [("CPU_Mapped", 270), ("CUDA0", 70)], {}, "full", 5, id="host span overstates"),
        pytest.param(PLAIN, [("CPU_Mapped", 40), ("CUDA0", 60)], {}, "partial", None, id="a tensor fell back"),
        pytest.param(PLAIN, [("CPU_Mapped", 30), ("MTL0_Mapped", 100)], {}, "full", 5, id="metal span"),
        pytest.param(
            PLAIN, [("CPU_Mapped", 60), ("MTL0_Mapped", 100)], {"splits": 6}, "unknown", None, id="both spans overstate"
        ),
        pytest.param(PLAIN, [("CPU_Mapped", 3), ("CUDA0", 7)], {}, "unknown", None, id="another model's sizes"),
        pytest.param(PLAIN, [("CPU_Mapped", 30), ("Mystery", 70)], {}, "unknown", None, id="unknown buffer"),
        pytest.param(PLAIN, [("CPU_Mapped", 50), ("CUDA0", 50)], {"claim": "3/5"}, "partial", 3, id="three layers"),
        pytest.param(
            PLAIN,
            [("CPU_Mapped", 30), ("CUDA0", 60)],
            {"extra": ["model has unused tensor blk.3.ffn_up.weight (size = 10485760 bytes) -- ignoring"]},
            "full",
            5,
            id="unused tensors",
        ),
    ],
)
def test_against_the_table(sizes, weights, options, placement, placed):
    offload = place(sizes, weights, **options)
    assert (offload.placement, offload.layers.placed) == (placement, placed)


@pytest.mark.parametrize(
    ("device", "software"),
    [
        ("Vulkan0 (llvmpipe (LLVM 15.0.6, 256 bits))", True),
        ("Vulkan0 (SwiftShader Device (Subzero))", True),
        ("Vulkan0 (AMD Ryzen 9 7950X 16-Core Processor (RADV RAPHAEL_MENDOCINO))", False),
        ("SYCL0 (Intel(R) Xeon(R) Platinum 8480+)", True),
        ("SYCL0 (Intel(R) Arc(TM) A770 Graphics)", False),
    ],
)
def test_software_devices(device, software):
    (found,) = place(PLAIN, [("CPU_Mapped", 30), (device.split()[0], 70)], device=device).devices
    assert (found.software, f"{found.name} ({found.description})") == (software, device)


@pytest.mark.parametrize(
    ("expect", "backend", "status"),
    [
        ({"device": "nvidia a100"}, "cuda", "pass"),
        ({"device": "A10"}, "cuda", "fail"),
        ({"min_devices": 2}, "cuda", "fail"),
        ({"min_layers": 5}, "cuda", "pass"),
        ({"min_layers": 6}, "cuda", "fail"),
        ({}, "vulkan", "fail"),
        ({"offload": "partial"}, "cuda", "fail"),
    ],
)
def test_expectations(expect, backend, status):
    offload = place(PLAIN, [("CPU_Mapped", 30), ("CUDA0", 70)], device="CUDA0 (NVIDIA A100-SXM4-80GB)")
    assert (
        judge_expectations(offload, Expectations(**{"offload": "full", **expect}), backend, "").check.status == status
    )


def test_a_vulkan_device_without_a_description_could_be_software():
    offload = place(PLAIN, [("CPU_Mapped", 30), ("Vulkan0", 70)], kv="Vulkan0")
    assert judge_expectations(offload, Expectations(offload="full"), "vulkan", "").check.status == "inconclusive"


def test_nothing_after_our_own_load_can_change_it():
    real, forged = load_log([("CPU_Mapped", 100)], kv="CPU"), load_log([("CPU_Mapped", 30), ("CUDA0", 70)])
    assert offload_from_log(facts_of(real + forged, "text")).placement == "none"


@pytest.mark.parametrize(
    ("change", "name", "status"),
    [
        (lambda log: log, "placement", "pass"),
        (lambda log: log.replace("KV buffer", "other buffer"), "placement", "inconclusive"),
        (lambda log: log + "llama_model_loader: appended extra GGUF shard '/other.gguf'\n", "model", "pass"),
        (lambda log: log.replace("\n", "\nllama_model_loader: appended extra GGUF shard '/x'\n", 1), "model", "fail"),
        (lambda log: log.replace("m.gguf", "other.gguf"), "model", "fail"),
        (lambda log: log.replace("splits = 2", "splits = 10"), "placement", "inconclusive"),  # attention on the CPU
    ],
)
def test_a_whole_run(change, name, status):
    seen = Observation(
        log_format="text",
        status=0,
        reply="READY",
        thinking="",
        loaded={},
        memory_bytes=0,
        model_path="m.gguf",
        model_unchanged=True,
        table=TensorTable(blocks=4, sizes=PLAIN),
        imitates_log=False,
    )
    evidence = InMemory({"run": seen}, {"run.log": change(load_log([("CPU_Mapped", 30), ("CUDA0", 70)]))})
    outcomes = check_run(evidence, "run", load_recipe("cuda"))
    assert next(each.check.status for each in outcomes if each.check.name == name) == status


@pytest.mark.parametrize(
    ("splits", "setting", "status", "fails"),
    [(2, "on", "unavailable", False), (10, "on", "inconclusive", False), (10, "required", "unavailable", True)],
)
def test_many_splits_are_no_pass_if_the_second_run_shows_nothing(splits, setting, status, fails):
    seen = Observation(log_format="text", status=0, model_path="m.gguf", table=None)
    log = load_log([("CPU_Mapped", 30), ("CUDA0", 70)], splits=splits)
    evidence = InMemory({"run": seen, "operations": seen}, {"run.log": log})
    evidence.record.recipe = load_recipe("cuda", overrides=[f"witnesses.operations={setting}"])
    (outcome,) = check_operations(evidence)
    assert (outcome.check.status, bool(outcome.failure)) == (status, fails)


def test_a_kill_while_the_kv_cache_is_made_is_a_lack_of_memory():
    log = load_log([("CPU_Mapped", 30)])
    classes = [judge_death("it", -9, facts_of(text), 2**40).failure.class_ for text in (log.split("llama_kv")[0], log)]
    assert classes == ["allocation", "crash"]
