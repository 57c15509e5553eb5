"""Several devices, several backends and padded buffers."""

import pytest

from harness import load_recipe
from harness.checks.evidence import Process
from harness.checks.placement.from_log import offload_from_log
from harness.features.run.checks import each_device
from harness.records import store
from harness.records.run_folder import StoredEvidence
from harness.schema.observation import Observation, TensorTable
from harness.verdicts.judge import judge
from tests.support.command import FIXTURES
from tests.support.logs import MIB, explained, facts_of, load_log

LOGS = FIXTURES / "logs"


def test_a_tensor_parallel_run_is_judged_by_its_members():
    log = (LOGS / "lavapipe-tensor-split.log").read_text()
    found = explained(log)
    assert (found.offload.placement, found.offload.backend) == ("full", "vulkan")
    assert [(each.name, each.software) for each in found.offload.devices] == [("Vulkan0", True), ("Vulkan1", True)]
    assert "software" in explained(log, expect="full").failure.summary
    without = "".join(line for line in log.splitlines(True) if "- device " not in line)
    assert "name its members" in explained(without, expect="full").offload.summary


def test_members_that_are_named_with_dev_keep_their_description():
    log = (LOGS / "lavapipe-tensor-split.log").read_text()
    bare = "".join(line.partition(" (")[0] + "\n" if "- device " in line else line for line in log.splitlines(True))
    assert explained(bare, expect="full").verdict == "inconclusive"
    listed = "".join(f"ggml_vulkan: {n} = llvmpipe (LLVM 15.0.6, 256 bits) (llvmpipe) | uma: 0\n" for n in range(2))
    assert [each.software for each in explained(listed + bare).offload.devices] == [True, True]


def test_what_the_cuda_backend_prints_for_eight_cards():
    log = (LOGS / "cuda-stand-in-eight-cards.log").read_text()
    process = Process(Observation(log_format="text", status=0, model_path=None, table=None), facts_of(log, "text"))
    assert len(explained(log, expect="full", backend="cuda").offload.devices) == 5
    assert each_device.devices_in_use(process, load_recipe("cuda")) == [f"CUDA{n}" for n in range(8)]
    assert len(each_device.devices_in_use(process, load_recipe("cuda", overrides=["run.args=[-ts, '1,0']"]))) == 5


@pytest.mark.parametrize("embeddings", [151936 * 2560 // 256 * 210, 151936 * 896 // 32 * 34], ids=["Q6_K", "Q8_0"])
@pytest.mark.parametrize(("beside", "is_full"), [(0, True), (MIB, False)])
def test_vulkans_pinned_buffer_is_padded_to_pages(embeddings, beside, is_full):
    sizes = {"token_embd.weight": embeddings, "blk.0.ffn_up.weight": 50 * MIB, "output.weight": 20 * MIB}
    host = -(-embeddings // 4096) * 4096 + 32 + beside
    log = load_log([("Vulkan_Host", host / MIB), ("Vulkan0", 70)], claim="2/2", kv="Vulkan0", device="Vulkan0 (780M)")
    assert (offload_from_log(facts_of(log), TensorTable(blocks=1, sizes=sizes)).placement == "full") == is_full


def test_a_missing_device_is_that_of_the_wanted_backend():
    failures = ["ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device", "ggml_vulkan: No devices found."]
    log = "\n".join(failures) + "\n" + load_log([("CPU_Mapped", 100)], kv="CPU")
    assert "ROCm" in explained(log, backend="hip").failure.summary
    assert "Vulkan" in explained(log, backend="vulkan").failure.summary
    assert explained(log, backend="cpu").verdict == "pass"


def test_a_record_from_before_a_check_does_not_need_it(harness, stand_ins, monkeypatch):
    folder = harness.folder(harness.verify("vulkan-software", "--bin-dir", stand_ins.bin_dir, code=0))
    monkeypatch.setattr(each_device, "devices_in_use", lambda *_: ["Vulkan0", "Vulkan1"])
    record = store.read(folder).record
    judged = [judge(StoredEvidence(folder, record.model_copy(update={"evidence_format": n}))) for n in (2, 4)]
    assert [each.verdict for each in judged] == ["pass", "inconclusive"]
