"""bench, tune and compare with the real llama-bench and llama-server."""

import csv
import json
import shutil
import subprocess

import pytest
import yaml

from harness import load_recipe
from tests.support import models
from tests.support.command import COMMAND

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build", "no_arithmetic")]

TINY = ["--set=bench={prefill: {depths: []}, decode: {tokens: 4, depths: [0]}, repetitions: 2}", "--json"]


def rows_of(result):
    return result.json["bench"]["rows"]


@pytest.fixture
def with_bench_script(harness, cpu_build, tmp_path):
    """A copy of the build, whose llama-bench runs some shell first."""

    def make(shell):
        harness("build", "cpu", "--set", "bench={}", code=0)
        copy = shutil.copytree(cpu_build, tmp_path / "bin", symlinks=True)
        (copy / "llama-bench").rename(copy / "real")
        (copy / "llama-bench").write_text(f'#!/bin/sh\n{shell}\nexec "$(dirname "$0")/real" "$@"\n')
        (copy / "llama-bench").chmod(0o755)
        return copy

    return make


def test_a_sweep_keeps_samples_and_conditions(harness, canary, tmp_path):
    model = shutil.copy(canary, tmp_path / "a,b.gguf")
    sweep = ["--sweep", "threads=1,2", "--sweep", "env.OMP_PROC_BIND=true,false", "--csv", "out.csv"]
    result = harness(
        "bench", "--model", model, *sweep, "--set", "run.args=[-t, 2, --load-mode, none]", "--json", code=0
    )
    rows = rows_of(result)
    assert [(row["test"], row["depth"]) for row in rows[:3]] == [("prefill", 0), ("decode", 0), ("decode", 512)]
    seen = [(row["conditions"]["threads"], row["conditions"]["env.OMP_PROC_BIND"]) for row in rows[::3]]
    assert seen == [("1", "true"), ("1", "false"), ("2", "true"), ("2", "false")]
    assert all(len(row["samples"]) == 5 and row["usage"]["peak_memory_bytes"] > 5e6 for row in rows)
    with (tmp_path / "out.csv").open() as file:
        assert [float(each["tokens_per_second"]) for each in csv.DictReader(file)] == [
            row["tokens_per_second"] for row in rows
        ]
    assert "bench.png" in result.json["files"]
    assert {row["conditions"]["mmap"] for row in rows} == {"false"}


def test_a_point_that_is_refused_does_not_end_the_sweep(harness):
    flags = ["--sweep", f"cpu_mask=0x1{'0' * 200},0x1", "--set", "run.slots=2", "--set", "run.args=[--top-k, 1]"]
    refused, measured = rows_of(harness("bench", *TINY, *flags, code=1))
    assert (refused["failure"]["class"], measured["verdict"]) == ("usage", "pass")
    found = [measured["conditions"].get(name) for name in ("args", "slots", "not_applied")]
    assert found == [None, "default", "--top-k 1 run.slots=2"]


@pytest.mark.parametrize(
    "command",
    [["tune", "--set=run.args=[--no-such-flag]"], ["bench", "--server", "--set=server.args=[--no-such-flag, 7]"]],
    ids=str,
)
def test_an_unknown_flag_fails(harness, command):
    assert harness(*command, "--json", code=1).failure["class"] == "usage"


def test_a_servers_sweep_says_what_had_no_effect(harness):
    flags = ["--callers", "1", "--sweep", "slots=2.0", "--sweep", "env.LLAMA_ARG_CTX_SIZE=512"]
    (row,) = rows_of(harness("bench", *TINY, *flags, code=0))
    assert (row["conditions"]["slots"], row["conditions"]["not_applied"]) == ("2", "env.LLAMA_ARG_CTX_SIZE=512")


def test_a_row_that_fell_back_gets_no_speed(harness, vulkan_build):
    result = harness("bench", "vulkan-software", *TINY, "--sweep", "devices=Vulkan0,none", code=1)
    found = [(row["offload"]["backend"], bool(row["tokens_per_second"] or row["samples"])) for row in rows_of(result)]
    assert (found, result.failure["class"]) == ([("vulkan", True), ("cpu", False)], "placement")
    assert '"backends": "Vulkan"' in (harness.folder(result) / "bench-002.out").read_text()


def test_a_model_cannot_forge_a_rows_placement(harness, tmp_path):
    (row,) = rows_of(harness("bench", "--model", models.forger(tmp_path / "forger.gguf"), *TINY, code=4))
    assert (row["offload"]["placement"], row["tokens_per_second"]) == ("unknown", None)


def test_a_sweep_that_is_killed_keeps_its_finished_rows(with_bench_script, tmp_path):
    bin_dir = with_bench_script('case "$*" in *"--threads 2"*) kill -9 $PPID; exit;; esac')
    command = [*COMMAND, "bench", "--bin-dir", bin_dir, *TINY, "--sweep", "threads=1,2", "--logs", "cut"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == -9
    record = json.loads(next(tmp_path.glob("cut/*/record.json")).read_text())
    assert (record["verdict"], record["finished"], len(record["bench"]["rows"])) == ("inconclusive", None, 1)


def test_a_reference_speed_fails_verify_too(harness):
    (reference,) = yaml.safe_load((harness.folder(harness("bench", *TINY, code=0)) / "references.yaml").read_text())
    reference["tokens_per_second"] *= 100
    result = harness("verify", *TINY, "--set", f"bench.references={json.dumps([reference])}", code=1)
    assert result.failure["class"] == "performance"


def test_a_server_at_one_to_three_callers(harness):
    rows = rows_of(harness("bench", "--server", "--callers", "3", "--json", code=0))
    assert [len(row["latency_ms"]["samples"]) for row in rows] == [5, 10, 15]
    assert all(0 < row["first_token_ms"]["p50"] < row["latency_ms"]["p50"] for row in rows)


@pytest.mark.long
def test_fewer_bits_lose_more(harness):
    rows = rows_of(harness("bench", "smollm2", "--quants", "Q4_K_M,q8_0", *TINY, code=0))
    source, small, large = (row["loss"] and row["loss"]["kl_divergence"] for row in rows)
    assert source is None
    assert 0 < large < small / 3
    assert int(rows[1]["conditions"]["model_bytes"]) < int(rows[2]["conditions"]["model_bytes"])


def test_tune_goes_on_after_running_out_of_memory(harness, with_bench_script):
    bin_dir = with_bench_script(
        'case "$*" in *"--flash-attn off"*) echo "failed to allocate compute pp buffers" >&2; exit 1;; esac'
    )
    flags = ["--aim", "prefill", "--budget", "60", "--output", "tuned.yaml", "--bin-dir", bin_dir, "--json"]
    result = harness("tune", *flags, code=0)
    assert "allocation" in {row["failure"] and row["failure"]["class"] for row in rows_of(result)}
    assert result.json["tuning"]["gain"]["interval"]
    run = harness.verify("tuned.yaml", code=0).json["recipe"]["run"]
    assert all(str(run[name]) == value for name, value in result.json["tuning"]["settings"].items())


def test_tune_names_the_budget_that_cut_its_first_trial(harness, with_bench_script):
    bin_dir = with_bench_script('case "$*" in *jsonl*) sleep 30;; esac')
    assert "raise --budget" in harness("tune", "--budget", "1", "--bin-dir", bin_dir, code=4).stdout


def test_tune_keeps_variables_and_the_servers_flags_but_no_secret(harness):
    flags = ["--set=run.env={HF_TOKEN: a-long-secret, OMP_PROC_BIND: 'true'}", "--set=server.args=[--metrics]"]
    result = harness("tune", "--aim", "server", "--callers", "1", *flags, "--output", "tuned.yaml", code=0)
    assert "env 'HF_TOKEN=[hidden]' OMP_PROC_BIND=true" in result.stdout
    tuned = load_recipe("tuned.yaml")
    assert (tuned.run.env, tuned.server.args) == ({"OMP_PROC_BIND": "true"}, ("--metrics",))


@pytest.mark.long
@pytest.mark.parametrize(("recipe", "aim"), [("cpu", "server"), ("vulkan-software", "decode")])
def test_tune_writes_a_command_line(harness, vulkan_build, recipe, aim):
    tuning = harness("tune", recipe, "--aim", aim, *TINY, "--budget", "90", code=0).json["tuning"]
    assert ("--parallel" if aim == "server" else "all") in tuning["argv"]


def test_compare_finds_a_slower_side_and_says_what_differs(harness):
    flags = ["--set", "bench.decode.depths=[]", "--set-b", "run.micro_batch=1", "--rounds", "8", "--json"]
    result = harness("compare", "default", "cpu", "--parts=speed", *flags, code=1)
    comparison = result.json["comparison"]
    assert (result.failure["class"], comparison["differences"]) == ("performance", {"micro_batch": ["512", "1"]})
    assert "".join(row["varied"]["side"] for row in rows_of(result)) == "ABBA" * 4
    assert {"compare.csv", "compare.png"} <= set(result.json["files"])


def test_compare_hides_the_secrets_of_b(harness, with_bench_script):
    bin_dir = with_bench_script('case "$*" in *jsonl*) echo "$HF_TOKEN" >&2; [ -z "$HF_TOKEN" ] || exit 1;; esac')
    flags = ["--bin-dir", bin_dir, "--set-b", "run.env.HF_TOKEN=a-long-secret"]
    folder = harness.folder(harness("compare", "cpu", "cpu", "--parts=speed", *TINY, *flags, code=1))
    assert "[hidden]" in (folder / "bench-002.log").read_text()
    assert not any(b"a-long-secret" in path.read_bytes() for path in folder.iterdir())
