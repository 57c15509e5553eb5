import codecs
import csv
import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import StageError, UsageError
from harness.features.server.checks.score import MATCHES, judge_score, score_of, wilson
from harness.parsers.answers import are_same_calls
from harness.programs.user_scripts import ClientError, Program, runnable
from harness.recipe.for_commands import load_recipe_for_server
from harness.recipe.held_out import Example, parse_set, read_set
from harness.schema.settings import HeldOut

ROWS = [("Capital of France?", "", "Paris"), ('Who said "oui; non"?', "Zoé did,\nthen left.", "Zoé")]
WANTED = [
    (({"role": "user", "content": "Capital of France?"},), "Paris"),
    (({"role": "user", "content": '<context>Zoé did,\nthen left.</context>\nWho said "oui; non"?'},), "Zoé"),
]


def as_csv(rows=ROWS, header=("question", "context", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows([header, *rows])
    return text.getvalue()


def as_jsonl(rows=ROWS, header=("question", "context", "answer")):
    return "".join(json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)


def gist(examples):
    return [(each.messages, each.answer) for each in examples]


SAVED = {
    "csv": as_csv().encode(),
    "csv with a BOM and CRLF": as_csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons": as_csv(delimiter=";").encode(),
    "Excel's hint at the separator": f"sep=;\n{as_csv(delimiter=';')}".encode(),
    "tabs in UTF-16": codecs.BOM_UTF16_LE + as_csv(delimiter="\t").encode("utf-16-le"),
    "other case": as_csv(header=("Question", " CONTEXT", "Answer "), quoting=csv.QUOTE_ALL).encode(),
    "empty rows": as_csv([(), ROWS[0], ("", "", ""), ROWS[1], ()]).encode(),
    "title": f"Held-out set, March\n\n{as_csv()}".encode(),
    "other columns": as_csv([(7, *row) for row in ROWS], ("id", "question", "context", "answer")).encode(),
    "joined files": (as_csv(ROWS[:1]) + "\ufeff" + as_csv(ROWS[1:], quoting=csv.QUOTE_ALL)).encode(),
    "joined files, other order": (
        as_csv(ROWS[:1]) + as_csv([ROWS[1][::-1]], ("Answer", "context", "question"))
    ).encode(),
    "jsonl from joined files": as_jsonl([ROWS[0], ("question", "context", "answer"), ROWS[1]]).encode(),
    "jsonl": as_jsonl().encode(),
    "jsonl, untidy": f"My set\n\n{as_jsonl(header=('Question', 'Context', 'ANSWER'))}\n".encode("utf-8-sig"),
    "messages": "".join(
        json.dumps({"messages": [*messages, {"role": "assistant", "content": answer}]}) + "\r\n"
        for messages, answer in WANTED
    ).encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_set_reads_the_same_however_it_was_saved(tmp_path, how):
    (tmp_path / "set").write_bytes(SAVED[how])
    assert gist(read_set(tmp_path / "set").examples) == WANTED


def test_the_system_prompt_comes_first_and_context_goes_in_the_first_user_message():
    turns = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user", "assistant")]
    (example,) = parse_set(json.dumps({"messages": turns, "context": "c"}), "set", "Be brief.").examples
    assert [each["content"] for each in example.messages] == ["Be brief.", "<context>c</context>\nu", "a", "u"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "set: the set is empty"),
        ("question,answer\n,\n", "set: the set is empty"),
        ("question,answer\nq,a\n\nq,a,b\n", "set:4: 3 fields"),
        ("question,answer,,\nHi, there,yes,\n", "set:2: 4 fields under a header of 2"),
        ("question,answer\nq,\n", "set:2: no answer"),
        ('question,answer\nq,a\n"q,a\nq,a\n', "set:3: not CSV"),
        ('{"question": "q", "answer": "a"}\n{"question": \n', "set:2: not JSON"),
        ('"question": "q", "answer": "a"}\n{"question": "q", "answer": "a"}\n', "set:1: not JSON"),
        ('{"messages": [{"role": "user"}]}', "set:1: `messages`"),
        ('[{"question": "q", "answer": "a"}]', "one JSON array"),
        ("question,answer,note\nq,a,n\nid,question,answer\n1,q,a\n", "set:3: a second header"),
        (
            '{"system": "a", "answer": "a", "messages": [{"role": "system", "content": "b"}, '
            '{"role": "user", "content": "q"}]}',
            "set:1: `system` differs",
        ),
        ("prompt,reply\nq,a\n", "neither JSON lines nor a CSV header"),
    ],
)
def test_a_broken_row_is_named_by_its_line(text, said):
    with pytest.raises(UsageError, match=said):
        parse_set(text, "set", None)


@pytest.mark.parametrize("write", [as_csv, as_jsonl])
def test_a_rows_system_column_comes_before_the_recipes_prompt(write):
    parsed = parse_set(write([("Own.", "q", "a"), ("", "q", "a")], ("System", "question", "answer")), "set", "Default.")
    assert [each.messages[0] for each in parsed.examples] == [
        {"role": "system", "content": text} for text in ("Own.", "Default.")
    ]
    assert not parsed.notices


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("question,answer\nq,a\nquestion,answer\n", "set: a repeated header is not scored: line 3."),
        ("question,answer,instructions,empty\nq,a,Be brief.,\n", "the column 'instructions'. The known"),
        (",question,answer\n0,q,a\n", "a column without a name"),
        ('{"question": "q", "answer": "a", "extra": [1]}', "the column 'extra'"),
        (
            '{"answer": "a", "messages": [{"role": "user", "content": "q", "weight": 1}]}',
            "the key 'weight' of a message",
        ),
    ],
)
def test_what_is_not_used_gets_a_notice(tmp_path, text, said):
    (tmp_path / "set").write_text(text)
    found = read_set(tmp_path / "set")
    assert (len(found.examples), len(found.notices)) == (1, 1)
    assert said in found.notices[0]


def test_an_answer_may_be_a_columns_name():
    assert len(parse_set("question,answer\nWhat is sent?,messages\nAnd back?,answer\n", "set", None).examples) == 2


@pytest.mark.parametrize(
    ("row", "count", "limit"), [("q,a\n", 3_000_000, "lines"), ("q,a\n", 11, "rows"), (",", 5_000_000, "characters")]
)
def test_an_oversized_set_is_refused(monkeypatch, row, count, limit):
    monkeypatch.setattr("harness.recipe.held_out.MAX_ROWS", 10)
    with pytest.raises(UsageError, match=rf"over the limit of [\d,]+ {limit}"):
        parse_set("question,answer\n" + row * count, "set", None)


_TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n",;'), min_size=1)
_CELL = _TEXT.map(str.strip).filter(bool)


@given(st.lists(st.tuples(_CELL, st.just(""), _CELL), min_size=1), st.sampled_from(",;\t"))
def test_no_row_is_lost_or_changed(rows, delimiter):
    for text in (as_csv(rows, delimiter=delimiter), as_jsonl(rows)):
        examples = parse_set(text, "set", None).examples
        assert [(each.messages[0]["content"], "", each.answer) for each in examples] == rows


@given(st.sampled_from(["", "question,answer\n", '{"messages": ']), st.text('qa,;"\n\r{}[]:1\0'))
def test_any_text_gives_rows_or_one_error(start, rest):
    try:
        examples = parse_set(start + rest, "set", None).examples
    except UsageError:
        return
    assert examples
    assert all(each.answer.strip() and each.messages for each in examples)


@pytest.mark.parametrize(
    ("match", "reply", "answer", "right"),
    [
        ("exact", " Paris\n", "Paris", True),
        ("exact", "paris", "Paris", False),
        ("normalised", "  PARIS. ", "Paris", True),
        ("normalised", "-1.5", "15", False),
        ("normalised", "C++", "C", False),
        ("normalised", "", "?", False),
        ("contains", "It is Paris, I think.", "paris", True),
        ("contains", "It is 142.", "42", False),
        ("contains", "It is 2.5kg", "5kg", False),
        ("contains", "It is 1.5kg", "1", False),
        ("contains", "It is 1.5kg.", "1.5kg", True),
        ("contains", "**Paris** - a well-known city!", "Paris, a well known city", True),
        ("contains", "किताब", "क", False),
        ("normalised", "\u20135", "\u22125", True),
        ("normalised", "1\u20135", "1 - 5", True),
        ("normalised", "- Paris", "Paris", True),
        ("normalised", "x!=1", "x != 1", True),
        ("contains", "首都は東京です", "東京", True),
        ("json", '```json\n{"b": 1.0, "a": [true]}\n```', '{"a": [true], "b": 1}', True),
        ("json", '{"a": 1}', '{"a": true}', False),
        ("json", "no", "no", False),
    ],
)
def test_matching(match, reply, answer, right):
    assert MATCHES[match](reply, answer) is right


@pytest.mark.parametrize("match", ["normalised", "contains"])
@pytest.mark.parametrize(
    "pair",
    [
        *("-5kg|5kg", "-20C|20C", "-$5|$5", ".5mg|5mg", "-.5|.5", "\u20135|5", "-x|x", "O-|O", "O+|O", "C#|C"),
        *("x != 1|x = 1", "3-2|3*2", "a-b|a*b"),
    ],
)
def test_a_sign_a_point_or_an_operator_counts(match, pair):
    one, other = pair.split("|")
    assert not MATCHES[match](one, other)
    assert not MATCHES[match](other, one)
    assert MATCHES[match](f"{one}.", one)


def test_the_interval_is_wilsons():
    assert wilson(81, 263) == (0.2553, 0.3662)


@pytest.mark.parametrize(
    ("right", "answered", "total", "expected", "status"),
    [
        (17, 20, 20, 0.9, "pass"),
        (16, 20, 20, 0.9, "inconclusive"),
        (160, 200, 200, 0.9, "fail"),
        (10, 10, 20, 0.9, "fail"),
        (0, 0, 20, 0.0, "fail"),
    ],
)
def test_a_score_against_the_expected_one(right, answered, total, expected, status):
    settings = HeldOut(path="set", expected=expected)
    outcome = judge_score(score_of(settings, "set", "", total=total, answered=answered, right=right), True)
    assert outcome.check.status == status
    assert status != "fail" or outcome.failure.hint.startswith("Suspect the chat template first")


@pytest.mark.parametrize(
    ("right", "answered", "start"), [(0, 0, "20 of 20 requests"), (9, 10, "10 of 20 requests"), (2, 19, "Suspect")]
)
def test_failed_requests_lead_the_hint_where_they_explain_the_score(right, answered, start):
    score = score_of(HeldOut(path="set", expected=0.9), "set", "", total=20, answered=answered, right=right)
    hint = judge_score(score, True, "Line 2: too long").failure.hint
    assert hint.startswith(start)
    assert ("Line 2: too long" in hint and "run.context" in hint) == (start != "Suspect")


def test_an_executable_script_is_run_with_uv_too(tmp_path, monkeypatch):
    for name in ("uv", "client.py"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert runnable([str(tmp_path / "client.py")], "client")[:2] == ("uv", "run")


def program(tmp_path, code):
    return Program((sys.executable, "-c", code), {"PYTHONUTF8": "1"}, tmp_path, 60, tmp_path / "scorer.log")


def test_a_long_row_reaches_the_client_or_is_named_as_too_long(tmp_path):
    client = program(tmp_path, "import json, sys; print(len(json.loads(sys.argv[2])[0]['content']))")
    assert client.ask([{"content": "東" * 30_000}]) == "30000"
    with pytest.raises(ClientError, match="too many for an argument"):
        client.ask([{"content": "東" * 1_000_000}])


@pytest.mark.parametrize("code", ["import no_such_module", "if"])
def test_a_scorer_that_crashes_is_not_a_wrong_reply(tmp_path, code):
    example = Example(2, (), "a")
    assert not program(tmp_path, "raise SystemExit('wrong')").accepts(example, "b")
    with pytest.raises(StageError) as raised:
        program(tmp_path, code).accepts(example, "b")
    assert "scorer.log" in raised.value.hint


@pytest.mark.parametrize(
    "args", ["--chat-template-file, t.jinja", "--api_key_file, keys.txt", "--lora-scaled, '/a.gguf:1,b.gguf:1'"]
)
def test_a_relative_file_for_the_server_is_refused(harness, args):
    assert "absolute path" in harness.verify(settings=[f"server.args=[{args}]"], code=2).stderr


@pytest.mark.parametrize("setting", ["expect.offload=full", "expect.device=H100", "expect={offload: full}"])
def test_no_placement_refuses_an_expectation_of_placement(setting):
    with pytest.raises(UsageError, match="contradicts"):
        load_recipe_for_server(None, None, None, [setting], check_placement=False)
    expect = load_recipe_for_server(None, None, None, [setting])[1]
    assert expect.offload == "full" or expect.device == "H100"


def test_a_row_of_a_fine_tuning_file_with_tools(tmp_path):
    def call(arguments):
        return {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }

    asked = {"role": "user", "content": [{"type": "text", "text": "Weather?", "image_url": None}]}
    row = {"tools": [{"name": "f"}], "messages": [asked, call({"city": "Oslo", "days": 2})]}
    (tmp_path / "set.jsonl").write_text(json.dumps(row))
    found = read_set(tmp_path / "set.jsonl")
    (example,) = found.examples
    assert (example.tools, found.notices) == (({"type": "function", "function": {"name": "f"}},), ())
    assert example.messages[0]["content"] == [{"type": "text", "text": "Weather?"}]
    assert are_same_calls([{"name": "f", "arguments": '{"days":2,"city":"Oslo"}'}], example.calls)
    assert not are_same_calls([{"name": "f", "arguments": '{"days":3,"city":"Oslo"}'}], example.calls)
    assert not are_same_calls([{"name": "g", "arguments": '{"days":2,"city":"Oslo"}'}], example.calls)


def test_an_empty_cell_of_pandas_is_empty():
    row = dict.fromkeys(("system", "context", "messages", "tools", "id"), float("nan"))
    parsed = parse_set(json.dumps({**row, "question": "NaN", "answer": "a"}), "set", None)
    assert (gist(parsed.examples), parsed.notices) == ([(({"role": "user", "content": "NaN"},), "a")], ())
    with pytest.raises(UsageError, match="set:1: no answer"):
        parse_set('{"question": "q", "answer": NaN}', "set", None)


@pytest.mark.parametrize("number", ["Infinity", "-Infinity", "NaN", "1e999"])
def test_a_number_that_cannot_be_sent_is_an_error_with_its_line(number):
    def forms(maximum):
        tools = f'[{{"name": "f", "parameters": {{"maximum": {maximum}}}}}]'
        yield f'\n{{"question": "q", "answer": "a", "tools": {tools}}}'
        yield as_csv([("q", "a", tools)], ("question", "answer", "tools"))

    for bad, good in zip(forms(number), forms("1e9"), strict=True):
        assert parse_set(good, "set", None).examples[0].tools
        with pytest.raises(UsageError, match=r"set:2: .*NaN or Infinity"):
            parse_set(bad, "set", None)


def test_the_fields_of_a_request_are_kept_and_a_sets_own_data_is_not():
    fields = {"tool_choice": "required", "response_format": {"type": "json_object"}, "max_tokens": 7, "stop": "1"}
    row = {"question": "Q", "answer": "A", "temperature": "mild", **fields}
    as_cells = [json.dumps(each) if isinstance(each, dict) else each for each in row.values()]
    csv.writer(text := io.StringIO()).writerows([row, as_cells])
    for saved in (json.dumps(row), text.getvalue()):
        found = parse_set(saved, "set", None)
        assert found.examples[0].body == fields
        assert "not sent to the model: the column 'temperature'." in found.notices[0]
