"""Each rule of a process catches its fault in every role, unless the table gives a reason why it does not apply."""

from types import SimpleNamespace
from typing import get_args

import pytest

from harness.checks.evidence import process_of
from harness.checks.outcome import worst
from harness.checks.process import PROCESS_RULES, Role, Wanted, judge_process
from harness.schema.observation import DriverReading, Observation
from harness.schema.recipe import Expectations
from tests.checks.test_trace import ATTENTION, LOG, TABLE
from tests.support import traces
from tests.support.evidence import InMemory

HEALTHY = {
    "program": "llama-cli",
    "status": 0,
    "model_path": "m.gguf",
    "table": TABLE,
    "loaded": {"/bin/libllama.so": "a"},
    "driver": DriverReading(nodes=("/dev/nvidia0",), nvidia_bytes=1 << 30),
}
RECORD = SimpleNamespace(build=SimpleNamespace(files={"libllama.so": "a"}), artifact=None, subject="source")
LOADED = LOG + "srv    load_model: model loaded\n"
FAULTS = {
    "backends load": {"seen": {"load_errors": {"libggml-cuda.so": "undefined symbol: x"}}},
    "ending": {"seen": {"status": -11}, "log": LOADED + "ggml.c:1: GGML_ASSERT(a) failed\n"},
    "errors": {"log": LOADED + "0.01.000.000 E srv  update_slots: something new went wrong\n"},
    "libraries": {"seen": {"loaded": {"/other/libllama.so": "b"}}},
    "model": {"seen": {"model_unchanged": False}},
    "placement": {"log": LOADED.replace("CUDA0 KV buffer", "CPU KV buffer")},
    "graph splits": {"log": LOADED.replace("splits = 2", "splits = 10")},
    "extra models": {"log": LOADED.replace("srv ", "clip_ctx: CLIP using CPU backend\nsrv ")},
    "warnings": {"log": LOADED + "load: missing pre-tokenizer type, using: 'default'\n"},
    "driver": {"seen": {"driver": DriverReading(nodes=())}},
    "trace": {"seen": {"why_untraced": "the disk is full", "lacks_trace": True}},
    "operations": {"seen": {"traced": True}, "trace": traces.FULL + traces.graph(traces.product("CUDA0"), ATTENTION)},
}
each_cell = pytest.mark.parametrize(
    ("rule", "role"),
    [pytest.param(rule, role, id=f"{rule.name}-{role}") for rule in PROCESS_RULES for role in get_args(Role)],
)


def judged(role, seen=None, log=LOADED, trace="", **wanted):
    observation = Observation(log_format="foreign" if role == "log" else "text", **HEALTHY | (seen or {}))
    process = process_of(InMemory({"p": observation}, {"p.log": log, "p.trace.jsonl": trace}), "p")
    return judge_process(process, Wanted(role, Expectations(offload="full"), "cuda", RECORD, **wanted))


@pytest.mark.parametrize("role", get_args(Role))
def test_a_healthy_process_passes(role):
    assert worst(judged(role).values()) is None
    assert worst(judged(role, {"traced": True}, trace=traces.FULL).values()) is None


@each_cell
def test_a_planted_fault_is_found_unless_there_is_a_reason(rule, role):
    against = worst([judged(role, **FAULTS[rule.name]).get(rule.check)])
    if role in rule.exempt:
        assert (against, len(rule.exempt[role].split()) > 5) == (None, True)
    else:
        assert against.check.name == rule.check


@pytest.mark.parametrize(("vouched", "status"), [(9, "inconclusive"), (10, "pass")])
def test_many_splits_pass_only_if_a_confirmed_run_had_as_many(vouched, status):
    assert judged("timed", **FAULTS["graph splits"], vouched_splits=vouched)["placement"].check.status == status


def test_a_trace_that_cannot_exist_is_only_unavailable():
    assert judged("main", {"why_untraced": "the program is static"})["trace"].check.status == "unavailable"
