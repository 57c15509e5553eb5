"""`explain` on real logs, in every wrapping, and as a command."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from harness import explain
from harness.cli.main import app
from harness.commands.explain import explain_log
from harness.parsers.lines import Log
from tests.support.command import FIXTURES
from tests.support.logs import WRAPPINGS, explained, gist, load_log

CAPTURED = {path.name: path.read_text() for path in sorted((FIXTURES / "logs").iterdir())}
PARTIAL = CAPTURED["lavapipe-ffn-on-cpu.log"]
# Written, not captured.
FULL = load_log([("CPU_Mapped", 30), ("CUDA0", 70)])
FAILED_BUILD = "[1/9] Building\nsrc/a.cpp:1:2: error: 'x' was not declared\nninja: build stopped: subcommand failed.\n"
FAILED_CONFIGURE = "-- x86 detected\nCMake Error at CMakeLists.txt:9 (message):\n  LLAMA_CUBLAS is deprecated\n"
LOGS = CAPTURED | {"full": FULL, "build": FAILED_BUILD, "configure": FAILED_CONFIGURE, "killed": FULL + "Killed\n"}


@pytest.mark.parametrize(
    ("name", "placement", "backend", "failure"),
    [
        ("lavapipe-full.jsonl", "full", "vulkan", None),
        ("lavapipe-ffn-on-cpu.log", "partial", "vulkan", None),
        ("cuda-stub-driver.jsonl", "none", "cpu", "device"),
    ],
)
def test_a_captured_log_and_the_lines_that_it_cites(name, placement, backend, failure):
    found = explain(FIXTURES / "logs" / name)
    assert (found.offload.placement, found.offload.backend) == (placement, backend)
    assert (found.failure and found.failure.class_) == failure
    assert found.offload.evidence
    for cited in found.offload.evidence:
        assert cited.file == name
        assert cited.text in CAPTURED[name].split("\n")[cited.line - 1]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_wrapping_changes_nothing(wrapping):
    for name, text in LOGS.items():
        wrapped, clean = gist(explained(WRAPPINGS[wrapping](text))), gist(explained(text))
        if name == "configure":  # its summary is a whole line, with the wrapper's prefix
            assert wrapped[1][1].endswith("LLAMA_CUBLAS is deprecated")
        else:
            assert wrapped == clean, name


@settings(max_examples=60)
@given(st.sampled_from([PARTIAL, CAPTURED["cuda-stub-driver.jsonl"]]), st.integers(0, 1000), st.integers(0, 1000))
def test_cutting_a_log_never_makes_it_full(text, one, other):
    lines = text.splitlines(keepends=True)
    start, end = sorted(at * len(lines) // 1000 for at in (one, other))
    for part in (lines[:end], lines[start:], lines[start:end]):
        assert explained("".join(part)).offload.placement != "full"


@settings(max_examples=60)
@given(st.sampled_from([FULL, FAILED_BUILD, FAILED_CONFIGURE, PARTIAL]), st.integers(1, 200))
def test_piece_boundaries_do_not_matter(text, size):
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert explain_log(Log("-", pieces)) == explain_log(Log("-", [text]))


WORDS = st.sampled_from([*FULL.split(" "), '{"log":', '"\\ud800', '"}', "\x1b[", "\r", "\n", "0", "9" * 30, "Meta("])
LINES = st.sampled_from([line for text in LOGS.values() for line in text.splitlines(True) if "load_t" in line][-60:])


@settings(max_examples=100)
@given(st.lists(st.binary() | (WORDS | LINES).map(lambda text: f"{text} ".encode()), max_size=25))
def test_no_bytes_raise(parts):
    found = explained(b"\n" + b"".join(parts), expect="full")  # a damaged gzip file is refused
    assert found.verdict != "pass" or found.offload.devices
    json.loads(found.model_dump_json())


def command(*args, stdin=""):
    return CliRunner().invoke(app, ["explain", *map(str, args)], input=stdin)


@pytest.mark.parametrize(
    ("log", "args", "code"),
    [
        ("full", "", 0),
        ("full", "--expect FULL --backend CUDA --set expect.device=L4 --set expect.min_layers=5", 0),
        ("full", "--expect partial", 1),
        ("full", "--expect none", 1),
        ("full", "--backend vulkan", 1),
        ("full", "--set expect.device=H100", 1),
        ("full", "--set expect.min_devices=2", 1),
        ("full", "--expect most", 2),
        ("full", "--backend cdua", 2),
        ("full", "--set expect.devise=L4", 2),
        ("full", "--set run.tokens=1", 2),
        ("killed", "--expect full", 1),
        ("build", "", 1),
        ("cuda-stub-driver.jsonl", "--expect none", 1),
        ("lavapipe-ffn-on-cpu.log", "", 0),
        ("lavapipe-ffn-on-cpu.log", "--expect full --set expect.software_device=true", 1),
        ("lavapipe-full.jsonl", "--expect full", 1),
        ("lavapipe-full.jsonl", "--expect full --set expect.software_device=true", 0),
    ],
)
def test_exit_codes(log, args, code):
    done = command("-", *args.split(), stdin=LOGS[log])
    assert done.exit_code == code, done.output


@pytest.mark.parametrize("args", [(), ("--expect", "full"), ("--expect", "none")])
@pytest.mark.parametrize(
    "log",
    ["", "0.01.000.000 I srv  llama_server: model loaded\n", PARTIAL[: PARTIAL.index("Vulkan0 model buffer")]],
    ids=["empty", "quiet", "cut"],
)
def test_a_log_that_does_not_tell_is_inconclusive_and_names_the_flag(log, args):
    done = command("-", "--json", *args, stdin=log)
    offload = json.loads(done.stdout)["offload"]
    assert (done.exit_code, offload["placement"], offload["backend"]) == (4, "unknown", None)
    assert "-lv 4" in offload["summary"]


@pytest.mark.parametrize("name", ["absent.log", "."])
def test_a_log_that_cannot_be_read_is_bad_input(name):
    done = command(name)
    assert done.exit_code == 2
    assert f"{name}: " in done.stderr


def test_json_from_a_real_pipe(harness):
    result = harness("explain", "-", "--json", "--expect", "none", stdin=WRAPPINGS["UTF-16"](FULL), code=1)
    offload = result.json["offload"]
    assert list(result.json) == ["offload", "failure", "failed_tries", "models"]
    assert offload["layers"] == {"claimed": 5, "placed": 5, "total": 5}
    assert offload["devices"] == [
        {"name": "CUDA0", "description": "NVIDIA L4", "software": False, "weight_bytes": 70 * 2**20}
    ]
    assert {"file": "-", "line": 3, "text": "load_tensors: offloaded 5/5 layers to GPU"} in offload["evidence"]
    assert set(result.failure) == {"class", "stage", "summary", "hint", "evidence", "reason"}
    assert result.failure["class"] == "placement"
    assert "FAIL" in result.stderr
