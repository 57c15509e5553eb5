"""The model that recites a template's turns, the turns themselves, and the judgement of what comes back."""

import random
from contextlib import suppress

import pytest

from harness.features.server.checks.parser import judge_parser
from harness.features.server.turns import TURNS, scripts_of
from harness.models.canary import TEMPLATE
from harness.models.header import HeaderError, read_header
from harness.models.reciter import vocabulary_of, write_reciter
from harness.models.template import DEFAULT
from harness.schema.parser import Recital, Recitals, Turn
from tests.support import models

REPLY, THOUGHT = TURNS["reasoning"].content, TURNS["reasoning"].reasoning
CALL = TURNS["a tool call"].calls[0]


def test_the_special_tokens_keep_their_types(tmp_path):
    path = models.variant(tmp_path / "own.gguf")
    vocabulary = vocabulary_of(path, read_header(path))
    assert [vocabulary.special[each] for each in ("<unk>", "</s>", "<|reply|>")] == [2, 3, 4]
    assert [list(vocabulary.types)[n] for n in vocabulary.encode("a<|reply|>")] == ["<0x61>", "<|reply|>"]
    write_reciter(path, vocabulary, [0], 8, {})
    assert vocabulary_of(path, read_header(path)) == vocabulary


def test_a_damaged_vocabulary_is_refused_or_read(tmp_path):
    path = models.variant(tmp_path / "own.gguf")
    whole, rng, read = path.read_bytes()[: read_header(path).bytes], random.Random(1), 0
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        with path.open("r+b") as file:
            file.write(damaged)
        with suppress(HeaderError):
            vocabulary = vocabulary_of(path, read_header(path))
            assert len(vocabulary.encode(vocabulary.eos)) == 1
            read += 1
    assert read > 50


@pytest.mark.parametrize(
    ("opening", "texts"),
    [
        ("", {"a reply": f"{REPLY}<end>"}),
        ("<think>\n", {"reasoning": f"{THOUGHT}</think>{REPLY}<end>"}),
        ("<think></think>", {"a reply": f"{REPLY}<end>"}),
    ],
)
def test_a_script_follows_from_the_prompt(opening, texts):
    turns = "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    template = f"{turns}{{% if add_generation_prompt %}}<assistant>{opening}{{% endif %}}"
    assert {each.name: each.text for each in scripts_of({DEFAULT: template}, {})} == texts


def test_the_canary_has_no_script():
    assert scripts_of({DEFAULT: TEMPLATE}, {}) == []


@pytest.mark.parametrize(
    ("name", "parsed", "reasoning_format", "status"),
    [
        ("reasoning", Turn(content=REPLY, reasoning=THOUGHT), "auto", "pass"),
        ("reasoning", Turn(content=REPLY), "auto", "fail"),
        ("reasoning", Turn(content=REPLY), "none", "fail"),
        ("reasoning", Turn(content=REPLY, reasoning=f"<think>{THOUGHT}"), "auto", "fail"),
        ("reasoning", Turn(content=f"{THOUGHT}</think>{REPLY}"), "auto", "fail"),
        ("reasoning", Turn(content=f"{THOUGHT}</think>{REPLY}"), "none", "pass"),
        ("a reply", Turn(content=f"{REPLY}<end>"), "auto", "fail"),
        ("a reply", None, "auto", "fail"),
        ("a tool call", Turn(calls=(CALL,)), "auto", "pass"),
        ("a tool call", Turn(calls=(CALL, CALL)), "auto", "fail"),
        ("a tool call", Turn(calls=(CALL | {"arguments": CALL["arguments"].replace("3", '"3"')},)), "none", "fail"),
    ],
)
def test_only_the_same_turn_passes(name, parsed, reasoning_format, status):
    recital = Recital(name=name, is_streamed=True, said="", meant=TURNS[name], cue="<think>", parsed=parsed)
    assert judge_parser(Recitals(recitals=(recital,), reasoning_format=reasoning_format)).check.status == status
