"""The witnesses, with stand-ins written from NVML's reference and the kernel's drm-usage-stats.rst."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from harness import HarnessError, load_recipe
from harness.checks.driver import judge_driver
from harness.checks.ending import judge_crash
from harness.checks.evidence import Process
from harness.checks.operations import judge_operations
from harness.checks.outcome import as_required, passed, unavailable, verdict_of
from harness.checks.placement.check import expectations_of
from harness.features.arithmetic.checks.backend_ops import judge_backend_ops
from harness.observers.resource_usage import read_driver
from harness.parsers.lines import Log
from harness.parsers.trace import last_graph
from harness.schema.observation import Observation
from harness.schema.results import Device, Offload
from tests.support.logs import facts_of

MIB, PID = 2**20, 4242
RENDER = "/dev/dri/renderD128"
NVIDIA = {"/dev/nvidiactl": "", "/dev/nvidia0": "", "/dev/nvidia-uvm": ""}


def offloaded(backend, software=False):
    device = Device(name="GPU0", description="a card", software=software, weight_bytes=1000 * MIB)
    return Offload(placement="full", backend=backend, devices=(device,))


def fdinfo(driver, *figures, client=7):
    head = ["pos:\t0", f"drm-driver:\t{driver}", "drm-pdev:\t0000:03:00.0", f"drm-client-id:\t{client}"]
    return "\n".join([*head, *figures, ""])


@pytest.fixture
def ask(tmp_path):
    def judge(nodes, offload, env=None):
        for folder in ("fd", "fdinfo"):
            (tmp_path / f"{PID}/{folder}").mkdir(parents=True)
        pairs = nodes.items() if isinstance(nodes, dict) else nodes
        for fd, (target, info) in enumerate([("/dev/pts/3", ""), ("/dev/null", ""), *pairs]):
            (tmp_path / f"{PID}/fd/{fd}").symlink_to(target)
            (tmp_path / f"{PID}/fdinfo/{fd}").write_text(info)
        return judge_driver(read_driver(PID, env or {}, tmp_path), offload).check

    return judge


@pytest.fixture
def nvml(monkeypatch):
    def install(*gpus):
        """Each GPU is a mapping from process id to MiB, or an NVML error code."""

        def processes(index):
            if isinstance(gpus[index], int):
                raise pynvml.NVMLError(gpus[index])
            return [SimpleNamespace(pid=pid, usedGpuMemory=mib and mib * MIB) for pid, mib in gpus[index].items()]

        for name, function in {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(gpus),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetComputeRunningProcesses": processes,
            "nvmlDeviceGetGraphicsRunningProcesses": processes,
        }.items():
            monkeypatch.setattr(pynvml, name, function)

    return install


@pytest.mark.parametrize(
    ("gpus", "status"),
    [
        pytest.param([{PID: 1500}], "confirmed", id="one card"),
        pytest.param([{PID: 600}, {PID: 600}], "confirmed", id="two cards"),
        pytest.param([{PID: 600}], "contradicted", id="in both lists, counted once"),
        pytest.param([{PID: 300, 1: 9000}], "contradicted", id="another process's memory"),
        pytest.param([{99: 1500}], "unavailable", id="a container: the host's process ids"),
        pytest.param([{PID: None}], "unavailable", id="no figure"),
        pytest.param([pynvml.NVML_ERROR_NO_PERMISSION], "unavailable", id="MIG"),
    ],
)
def test_nvml(ask, nvml, gpus, status):
    nvml(*gpus)
    assert ask(NVIDIA, offloaded("cuda")).status == status


def test_two_cards_in_the_log_need_two_in_nvml(ask, nvml):
    nvml({PID: 3000}, {})
    one = offloaded("cuda")
    assert ask(NVIDIA, one.model_copy(update={"devices": one.devices * 2})).status == "unavailable"


def test_a_containers_process_id_may_be_anothers_on_the_host(ask, nvml, tmp_path):
    nvml({PID: 4})
    (tmp_path / f"{PID}/ns").mkdir(parents=True)
    (tmp_path / f"{PID}/ns/pid").symlink_to("pid:[4026532999]")
    assert ask(NVIDIA, offloaded("cuda")).status == "unavailable"


@pytest.mark.parametrize(("status", "class_"), [(-11, "crash"), (-6, "crash"), (-9, None), (1, None), (0, None)])
def test_a_witness_run_that_crashes_fails(status, class_):
    outcome = judge_crash("arithmetic", Process(Observation(log_format="text", status=status), facts_of("")))
    assert (outcome and outcome.failure.class_) == class_


def test_unified_memory_is_no_contradiction(ask, nvml):
    nvml({PID: 300})
    assert ask(NVIDIA, offloaded("cuda"), {"GGML_CUDA_ENABLE_UNIFIED_MEMORY": "1"}).status == "unavailable"


AMD_600 = fdinfo("amdgpu", "drm-memory-vram:\t614400 KiB")
INTEL = fdinfo("i915", "drm-total-system0:\t1100 MiB", "drm-resident-system0:\t20 MiB")


@pytest.mark.parametrize(
    ("nodes", "status"),
    [
        pytest.param({RENDER: fdinfo("amdgpu", "drm-memory-vram:\t1126400 KiB")}, "confirmed", id="amdgpu"),
        pytest.param({RENDER: INTEL}, "confirmed", id="an integrated GPU"),
        pytest.param([(RENDER, AMD_600), (RENDER, AMD_600)], "contradicted", id="one client, two descriptors"),
        pytest.param([(RENDER, AMD_600), (RENDER, AMD_600.replace("\t7", "\t8"))], "confirmed", id="two clients"),
        pytest.param(
            {RENDER: fdinfo("xe", "drm-total-vram0:\t4 MiB", "drm-total-cycles-rcs:\t9999999999")},
            "contradicted",
            id="cycles are not bytes",
        ),
        pytest.param({RENDER: AMD_600 + "drm-memory-gtt:\t900 MiB\n"}, "unavailable", id="spilt into system memory"),
        pytest.param({RENDER: fdinfo("i915")}, "unavailable", id="an old kernel"),
        pytest.param({RENDER: AMD_600, "/dev/kfd": ""}, "unavailable", id="ROCm"),
        pytest.param({"/dev/dxg": ""}, "unavailable", id="WSL"),
        pytest.param({}, "contradicted", id="no GPU open"),
    ],
)
def test_drm_and_device_nodes(ask, nodes, status):
    assert ask(nodes, offloaded("vulkan")).status == status


def test_nothing_to_ask_is_unavailable(ask, tmp_path):
    assert judge_driver(read_driver(PID, {}, tmp_path / "no-proc"), offloaded("metal")).check.status == "unavailable"
    assert ask({}, offloaded("vulkan", software=True)).status == "unavailable"


@pytest.mark.skipif(not os.access("/proc/self/fd", os.R_OK), reason="this system has no /proc")
def test_a_real_process_without_a_gpu_contradicts_a_claimed_offload():
    reading = read_driver(os.getpid(), {})
    assert judge_driver(reading, offloaded("cuda")).failure.class_ == "placement"
    assert judge_driver(reading, Offload(placement="none")).check.status == "confirmed"


def test_unavailable_is_never_a_pass_and_fails_only_where_required():
    silent = unavailable("driver", "no figures")
    assert verdict_of([silent]) == "inconclusive"
    assert verdict_of([passed("run", ""), as_required(silent, "on", "device")]) == "pass"
    assert verdict_of([passed("run", ""), as_required(silent, "required", "device")]) == "fail"


def test_deep_adds_witnesses_and_weakens_none():
    witnesses = load_recipe("vulkan", overrides=["witnesses.arithmetic=required"], deep=True).witnesses
    assert (witnesses.operations, witnesses.arithmetic) == ("on", "required")
    with pytest.raises(HarnessError, match=r"witnesses\.driver"):
        load_recipe("vulkan", overrides=["witnesses.driver=off"])


def dump(*nodes):
    """Written from the format in ggml-backend.cpp."""
    lines = (
        f"node #{n:3} ({op:>10.10}): {name:>20} (   1K) [{on:>5.5}         ]" for n, (op, name, on) in enumerate(nodes)
    )
    return "\n".join(["## SPLIT #0: CPU # 0 inputs", *lines, ""])


LOOKUP, PRODUCT = ("GET_ROWS", "embd", "CPU"), ("MUL_MAT", "Qcur-0", "CUDA0")


@pytest.mark.parametrize(
    ("nodes", "overrides", "status"),
    [
        ([LOOKUP, PRODUCT], [], "confirmed"),
        ([LOOKUP, PRODUCT, ("FLASH_ATTN_EXT", "fattn-0", "CPU")], [], "contradicted"),
        ([LOOKUP, PRODUCT, ("MUL_MAT", "kq-0", "CPU")], ["expect.host_kv_cache=true"], "confirmed"),
        ([LOOKUP, PRODUCT, ("MUL_MAT_ID", "ffn_moe_up-0", "CPU")], ["expect.host_kv_cache=true"], "contradicted"),
        ([LOOKUP, PRODUCT, ("MUL_MAT", "ffn_up-0", "BLAS")], [], "contradicted"),
        ([LOOKUP, PRODUCT, ("MUL_MAT", "ffn_up-0", "CPU")], ["expect.offload=partial"], "confirmed"),
        ([LOOKUP, ("MUL_MAT", "ffn_up-0", "CPU")], ["expect.offload=partial"], "contradicted"),
        ([LOOKUP], [], "unavailable"),
    ],
)
def test_operations_of_the_last_graph(nodes, overrides, status):
    graph = last_graph(Log("operations.log", [dump(PRODUCT) + dump(*nodes)]), "text")
    assert judge_operations(graph, expectations_of(load_recipe("cuda", overrides=overrides))).check.status == status


@pytest.mark.parametrize(
    ("output", "exit_status", "status"),
    [
        ("  12/12 tests passed\n2/2 backends passed\n", 0, "confirmed"),
        ("  ADD(type=f32): FAIL\n  11/12 tests passed\n", 1, "contradicted"),
        ("  0/0 tests passed\n2/2 backends passed\n", 0, "unavailable"),
        ("  Skipping\n2/2 backends passed\nOK\n", 0, "unavailable"),
        ("", -11, "contradicted"),
        ("  12/12 tests passed\n", None, "unavailable"),
    ],
)
def test_backend_ops_needs_tests_that_ran(output, exit_status, status):
    assert judge_backend_ops(Log("ops.log", [output]), exit_status, "CUDA0").check.status == status
