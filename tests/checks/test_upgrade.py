"""What blocks the move from A to B, on written evidence."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import load_recipe
from harness.features.server.checks.tools import LACKS
from harness.features.upgrade import checks
from harness.parsers.shapes import fields_of
from harness.records.run_folder import RunFolder
from harness.redaction import Secrets
from harness.reports import pages
from harness.schema.record import Record
from harness.schema.results import Offload
from harness.schema.speed import Comparison
from harness.schema.upgrade import OF_A_SERVER, Side
from harness.system import host
from harness.verdicts.findings import with_findings
from harness.verdicts.judge import judge

MIB = 2**20
CONTEXT = "default_generation_settings.n_ctx"
HELP = {"--port": "--port N (default: 8080)", "-c": "-c, --ctx-size N", "--ctx-size": "-c, --ctx-size N"}
HELP |= {"-ctk": "-ctk TYPE", "-t": "-t N", "--timeout": "--timeout N", "-fa": "-fa [on|off]"}
HELP |= dict.fromkeys(("--jinja", "--no-jinja"), "--jinja, --no-jinja (default: enabled) (env: LLAMA_ARG_JINJA)")
ON_A_GPU = {"backend": "cuda", "devices": [{"name": "0", "description": None, "software": False, "weight_bytes": MIB}]}


def shape(answer, status=200):
    return {"/x": {"status": status, "fields": fields_of(json.dumps(answer))}}


def rows(rights):
    return {f"line {n}": {"question": "?", "text": mark, "right": mark == "+"} for n, mark in enumerate(rights)}


def tokens(ids, is_original=None):
    return {"digits": {"text": "1", "ids": ids, "is_original": is_original}}


ANSWERS = {
    "props": {CONTEXT: "4096"},
    "shapes": shape({"usage": {"tokens": 1}, "choices": [{"message": {"content": "a", "tool_calls": [1]}}]}),
    "tokens": tokens([1]),
    "likely": {1: {1: 0.6, 2: 0.3}},
    "vectors": [[1, 0]],
    "replies": rows("++++++--"),
    "host_bytes": 100 * MIB,
    "device_bytes": 100 * MIB,
}


def side(settings=None, options=None, offload=ON_A_GPU, has_line=True, checks=(), binaries="new", **answers):
    return Side(
        has_line=has_line,
        settings=settings or {},
        binaries={"llama-server": binaries},
        model="hash",
        quantization="Q4_K_M",
        ranks=False,
        offload=Offload(**offload),
        checks=checks,
        options={"help": HELP, "rejected": {}, "ignored": {}} | (options or {}),
        answers=ANSWERS | answers,
    )


@pytest.fixture
def compare(tmp_path):
    machine = host.describe()

    def run(b, a=None, accept=()):
        recipe = load_recipe(overrides=[f"compare.accept={json.dumps(accept)}"])
        about = {"format": 1, "evidence_format": 6, "id": "id", "kind": "compare", "harness": "0", "host": machine}
        comparison = Comparison(a="a", b="b", threshold=0, parts=OF_A_SERVER)
        record = Record(**about, started=datetime(2027, 1, 2, tzinfo=UTC), recipe=recipe, comparison=comparison)
        folder = RunFolder(tmp_path, record, Secrets(()))
        folder.write(checks.A, (a or side()).model_copy(update={"binaries": {"llama-server": "old"}}))
        folder.write(checks.B, b)
        found = judge(folder)
        ending = {"verdict": found.verdict, "failure": found.failure, "checks": [each.check for each in found.outcomes]}
        return with_findings(folder).model_copy(update=ending)

    return run


def blocking(record):
    names = [each.name for each in record.comparison.changes if each.blocks]
    assert record.verdict == ("fail" if names else "pass")
    return names


NEW_PORT = {"help": HELP | {"--port": "--port N (default: 9931)"}}
REPLY = {"choices": [{"message": {"content": "a"}}]}


@pytest.mark.parametrize(
    ("name", "b"),
    [
        ("flags.--mlock", side(options={"rejected": {"--mlock": "gone"}})),
        ("flags.LLAMA_ARG_X", side(options={"ignored": {"LLAMA_ARG_X": "gone"}})),
        ("api./x", side(shapes={"/x": {"status": 200, "fields": fields_of("no JSON")}})),
        ("api./x", side(shapes={})),
        ("api./x.choices", side(shapes=shape({"usage": {"tokens": 1}, "choices": []}))),
        ("embeddings", side(vectors=[])),
        ("defaults.port", side(options=NEW_PORT)),
        ("defaults.ctx-size", side(props={CONTEXT: "2048"})),
        ("api./x", side(shapes=shape({}, 500))),
        ("api./x.usage", side(shapes=shape(REPLY))),
        ("api./x.usage.tokens", side(shapes=shape({"usage": {"tokens": "1"}, **REPLY}))),
        ("api.server.tools", side(checks=[{"name": "server.tools", "status": "fail", "detail": ""}])),
        ("tokens.digits", side(tokens=tokens([2]))),
        ("logits", side(likely={1: {1: 0.3, 2: 0.6}})),
        ("logits", side(likely={1: {3: 0.9, 4: 0.01}})),
        ("embeddings", side(vectors=[[2, 0]])),
        ("embeddings", side(vectors=[[1, 0, 0]])),
        ("held_out.score", side(replies=rows("--------"))),
        ("memory.offload", side(offload={"backend": "cpu"})),
        ("memory.host", side(host_bytes=200 * MIB)),
    ],
)
def test_each_kind_of_change_blocks(compare, name, b):
    assert blocking(compare(b)) == [name]


@pytest.mark.parametrize(
    "b",
    [
        side(),
        side({"--port": "80"}, NEW_PORT),
        side({"OMP_X": "1"}, {"ignored": {"OMP_X": "unread"}}),
        side(options=NEW_PORT, has_line=False),
        side(props={CONTEXT: "8192"}),
        side(shapes=shape({"usage": {"tokens": 1.5, "more": 1}, "choices": [{"message": {"content": None}}]})),
        side(likely={1: {1: 0.58, 2: 0.32}}),
        side(vectors=[[1, 0.02]]),
        side(replies=rows("+---++++")),
        side(host_bytes=150 * MIB),
    ],
)
def test_rounding_and_what_nothing_relies_on_do_not_block(compare, b):
    assert blocking(compare(b)) == []


def test_tokens_may_change_only_towards_the_original(compare):
    right, wrong = side(tokens=tokens([1], True)), side(tokens=tokens([2], False))
    assert (blocking(compare(right, wrong)), blocking(compare(wrong, right))) == ([], ["tokens.digits"])


def test_only_a_setting_that_can_explain_a_change_excuses_it(compare):
    other = {"likely": {1: {1: 0.1, 2: 0.8}}}
    excused = compare(side({"-ctk": "q4_0"}, **other))
    assert (blocking(excused), excused.not_checked) == ([], ("compare.logits",))
    assert blocking(compare(side({"-ctk": "q4_0"}, NEW_PORT, tokens=tokens([2])))) == ["defaults.port", "tokens.digits"]
    assert blocking(compare(side({"-t": "4", "backend": "hip", "--new-spelling": "1"}, **other))) == ["logits"]
    for harmless in ({"--timeout": "9"}, {"--jinja": ""}, {"LLAMA_ARG_JINJA": "true"}):
        assert blocking(compare(side(harmless, tokens=tokens([2]), **other))) == ["tokens.digits", "logits"]
    assert blocking(compare(side({"--no-jinja": ""}, tokens=tokens([2]), shapes=shape({}, 500)))) == ["api./x"]
    assert blocking(compare(side({"--timeout": "9"}, binaries="old", **other))) == []
    assert blocking(compare(side({"-fa": "on"}, **other), side({"-fa": ""}))) == ["logits"]
    assert blocking(compare(side({"-c": "9"}, **other), side({"--ctx-size": "9"}))) == ["logits"]


@pytest.mark.parametrize(
    ("accepted", "blocks"),
    [
        ({"change": "defaults.port"}, False),
        ({"change": "defaults", "until": "2027-01-02"}, False),
        ({"change": "*.po*"}, False),
        ({"change": "defaults.po"}, True),
        ({"change": "defaults.port", "until": "2027-01-01"}, True),
    ],
)
def test_a_change_is_accepted_by_its_name_until_its_day(compare, accepted, blocks):
    assert bool(blocking(compare(side(options=NEW_PORT), accept=[{"reason": "Read.", **accepted}]))) == blocks


def test_a_port_that_only_a_names_has_moved(compare):
    assert blocking(compare(side(), side({"--port": "80"}))) == ["defaults.port"]


def test_a_line_that_cannot_start_cannot_be_accepted(compare):
    rejecting = side(options={"rejected": {"--mlock": "gone"}})
    assert blocking(compare(rejecting, accept=[{"change": "*", "reason": "Read."}])) == ["flags.--mlock"]


def test_a_server_that_fails_on_both_sides_decides_nothing(compare):
    assert compare(side(error="it ended"), side(error="it ended")).verdict == "inconclusive"
    assert compare(side(error="it ended")).verdict == "fail"


def test_a_reply_stays_text_in_both_pages(compare):
    hostile = "<script>|[x](y)"
    a, b = (side(replies={"line 1": {"question": hostile, "text": text}}) for text in ("a", hostile))
    found = pages.of_comparison(compare(b, a))
    assert "<script>" not in found[pages.HTML] + found[pages.MARKDOWN]
    assert "<b>B</b>&lt;script&gt;" in found[pages.HTML]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner),
)


@settings(derandomize=True, max_examples=100)
@given(st.dictionaries(st.text("ab", min_size=1), JSON), st.text())
def test_a_stream_has_the_fields_of_its_events(event, noise):
    text = json.dumps(event)
    assert fields_of(f"data: {text}\n\ndata: {text}\n\ndata: [DONE]") == fields_of(text)
    assert set(event) <= set(fields_of(text))
    assert all(fields_of(noise).values())


@pytest.mark.parametrize(
    ("part", "answers"),
    [
        ("memory", {"host_bytes": None}),
        ("memory", {"device_bytes": None}),
        ("held_out", {"replies": rows("+++")}),
        ("logits", {"likely": {2: {1: 0.6}}}),
        ("held_out", {"replies": {"line 0": {"question": "another", "text": "-", "right": False}}}),
    ],
)
def test_a_part_with_nothing_to_compare_is_not_called_unchanged(compare, part, answers):
    for b, status in ((side(), "pass"), (side(**answers), "unavailable")):
        assert [each.status for each in compare(b).checks if each.name == f"compare.{part}"] == [status]


@pytest.mark.parametrize("detail", [*LACKS, "the model did not get to the end of a forced call"])
def test_the_loss_of_tools_blocks_whatever_its_cause(compare, detail):
    a, b = (side(checks=[{"name": "server.tools", "status": s, "detail": detail}]) for s in ("pass", "unavailable"))
    assert blocking(compare(b, a)) == ["api.server.tools"] * (detail in LACKS)
