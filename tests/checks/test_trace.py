"""Placement and operations from a trace, alone and beside a log."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.checks.evidence import process_of
from harness.checks.operations import judge_traced_operations
from harness.checks.placement.check import check_placement
from harness.parsers.lines import Log
from harness.parsers.trace import read_trace
from harness.redaction import Secrets
from harness.schema.observation import Observation, TensorTable
from harness.schema.recipe import Expectations
from harness.system.hidden_files import hide_in_file
from tests.support.evidence import InMemory
from tests.support.traces import BLOCK, BODY, EMBEDDING, FULL, LOOKUP, MIB, graph, load, product

TABLE = TensorTable(blocks=1, sizes=dict.fromkeys(EMBEDDING + BODY, MIB))
LOG = """\
llama_model_load_from_file_impl: using device CUDA0 (NVIDIA L4) - 2048 MiB free
llama_model_loader: loaded meta data with 23 key-value pairs and 5 tensors from m.gguf (version GGUF V3)
load_tensors: offloaded 2/2 layers to GPU
load_tensors:   CPU_Mapped model buffer size =     1.00 MiB
load_tensors:        CUDA0 model buffer size =     4.00 MiB
llama_kv_cache:      CUDA0 KV buffer size =     8.00 MiB
llama_context: graph splits = 2
"""
ON_THE_HOST = load({"CPU_Mapped": EMBEDDING + BODY}) + graph(LOOKUP, product("CPU"), kv="CPU")
ATTENTION = ("FLASH_ATTN_EXT", "CPU", "fattn-0", "")
TIED = load({"CPU_Mapped": EMBEDDING, "CUDA0": BLOCK})


def process(trace, log=LOG):
    seen = Observation(log_format="text", status=0, model_path="m.gguf", table=TABLE, traced=True)
    return process_of(InMemory({"run": seen}, {"run.log": log, "run.trace.jsonl": trace}), "run")


@pytest.mark.parametrize(
    ("trace", "placement"),
    [
        (FULL, "full"),
        (ON_THE_HOST, "none"),
        (load({"CUDA_Host": EMBEDDING + BODY[1:], "CPU_REPACK": BODY[:1]}), "none"),
        (load({"CUDA0": EMBEDDING, "CPU": BODY[:-1], "AMX": BODY[-1:]}), "none"),
        (load({"Vulkan_Host": EMBEDDING + BODY[:1], "Vulkan0": BODY[1:]}), "partial"),
        (load({"CPU": EMBEDDING, "Meta()": BODY}), "unknown"),
        (load({"CPU": EMBEDDING, "NewNPU0": BODY}), "unknown"),
        (load({"CPU_Mapped": EMBEDDING, "CUDA0": BLOCK + EMBEDDING}), "full"),
        (TIED, "unknown"),
        (TIED + graph(LOOKUP, product("CUDA0")), "full"),  # an embedding model has no output layer
        (TIED + graph(LOOKUP, product("CPU", "token_embd.weight")), "partial"),
        (TIED + graph(LOOKUP, product("CUDA0", "CUDA0#token_embd.weight#0"), tokens=64), "partial"),
        (load({"CUDA0": BODY}, path="draft.gguf", model="0") + ON_THE_HOST, "none"),
    ],
)
def test_placement_by_the_trace_alone(trace, placement):
    assert check_placement(process(trace, log=""), Expectations(), None)[0].placement == placement


@pytest.mark.parametrize(
    ("trace", "log", "status"),
    [
        (FULL, LOG, "pass"),
        (ON_THE_HOST, LOG, "fail"),
        (FULL, LOG.replace("2/2", "1/2"), "inconclusive"),
        (FULL, LOG.replace("4.00", "3.00"), "inconclusive"),
        (FULL, LOG.replace("CUDA0 KV", "CPU KV"), "inconclusive"),
        (FULL, LOG.replace("CUDA0", "CUDA1"), "inconclusive"),
        (FULL, LOG.replace("L4", "H100"), "inconclusive"),
        (FULL.replace("m.gguf", "other.gguf"), LOG, "inconclusive"),
        (FULL[:-5], LOG, "inconclusive"),
        ("", LOG, "inconclusive"),
    ],
)
def test_a_pass_needs_trace_and_log_to_agree(trace, log, status):
    assert check_placement(process(trace, log), Expectations(offload="full"), "cuda")[1].check.status == status


@pytest.mark.parametrize(
    ("trace", "expect", "status"),
    [
        (FULL, {"offload": "full"}, "confirmed"),
        (FULL + graph(product("CUDA0"), ATTENTION), {"offload": "full"}, "contradicted"),
        (FULL + graph(product("CUDA0"), ATTENTION), {"offload": "full", "host_kv_cache": True}, "confirmed"),
        (FULL + graph(product("BLAS"), tokens=512), {"offload": "full"}, "contradicted"),
        (ON_THE_HOST + graph(product("CUDA0"), tokens=512), {"offload": "none"}, "confirmed"),
        (ON_THE_HOST + graph(product("CUDA0")), {"offload": "none"}, "contradicted"),
    ],
)
def test_operations_of_prompts_and_of_decoding(trace, expect, status):
    assert judge_traced_operations(process(trace), Expectations(**expect)).check.status == status


@pytest.mark.parametrize(("size", "status"), [(8, "pass"), (MIB, "inconclusive")])
def test_the_log_cannot_show_a_few_bytes_on_the_host(size, status):
    host = {"tensors": [["token_embd.weight", MIB], ["blk.0.ssm_a", size]], "bytes": MIB + size}
    lines = FULL.splitlines(keepends=True)
    lines[1] = json.dumps(json.loads(lines[1]) | host, separators=(",", ":")) + "\n"
    assert check_placement(process("".join(lines)), Expectations(offload="partial"), None)[1].check.status == status


def test_an_adapter_is_no_model():
    adapter = load({"CPU": ["blk.0.attn_q.weight.lora_a"]}, path="lora.gguf", model="2")
    assert [model.given_path for model in read_trace(Log("t", [FULL, adapter])).models] == ["m.gguf"]


@given(st.integers(1, len(FULL) - 1))
def test_a_trace_reads_the_same_in_pieces_and_is_damaged_if_cut_within_a_report(cut):
    assert read_trace(Log("t", [FULL[:cut], FULL[cut:]])) == read_trace(Log("t", [FULL]))
    is_between_reports = FULL[cut - 1] == "\n" and not FULL.startswith('{"operation"', cut)
    assert bool(read_trace(Log("t", [FULL[:cut]])).damage) != is_between_reports


@given(st.integers(0, len(FULL)), st.text(max_size=8))
def test_no_text_makes_the_reader_raise(place, text):
    trace = read_trace(Log("t", [FULL[:place], text, FULL[place:]]))
    assert trace.damage or trace.stray_graphs or [len(model.graphs) for model in trace.models] == [1]


def test_a_secret_is_hidden_in_a_path_and_not_in_the_name_of_a_device(tmp_path):
    (path := tmp_path / "run.trace.jsonl").write_text(
        load({"Vulkan0": BODY}, "/llvmpipe/m.gguf", description="llvmpipe")
    )
    hide_in_file(path, Secrets(("llvmpipe",)))
    (model,) = read_trace(Log("t", [path.read_text()])).models
    assert (model.path, model.weights[0].facts.description) == ("/[hidden]/m.gguf", "llvmpipe")
