"""A held-out set's replies, scored and held against the score that training reported."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.features.server.checks.template import check_template
from harness.parsers.answers import are_same_calls, as_json
from harness.parsers.server_answers import json_lines
from harness.schema.server import Score, ScoredSet
from harness.schema.settings import HeldOut

NAME = "server.score"
ANSWERS = "answers.jsonl"

_Z = 1.959964  # 95%
_ROUNDING = 1e-9
_DASHES = re.compile("[\u2010-\u2013\u2212]")
# Punctuation that is an operator or a sign where it stands becomes a symbol, and so counts.
_OPERATORS = (
    (re.compile(r"!="), "\u2260"),
    (re.compile(r"(?<!\w)!(?=[\w(])"), "\u00ac"),
    (re.compile(r"(?<=[\w)])( ?)\*\1(?=[\w(])"), " \u00d7 "),
    (re.compile(r"(?<=\d)( ?)-\1(?=\d)"), " \u2212 "),
)
_LETTER = r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff]"  # \w lacks accents and Indic vowel signs
_WORD = re.compile(
    rf"""(?:(?<![\w-])-[$\u00a2-\u00a5\u20a0-\u20c0(]?)?   # -5kg is not 5kg, nor -$5 $5
    (?:(?<![\w.])\.(?=\d))?                                # .5mg is not 5mg
    {_LETTER}+(?:(?<=\d)[.,:/]\d{_LETTER}*)*               # 2.5kg holds neither 2 nor 5kg
    (?:(?:-|[+\#]+)(?![\w+-]))?                            # O- is not O, nor C++ C
    |[^\w\s]""",
    re.VERBOSE,
)
_PUNCTUATION = frozenset(".,;:!?\"'`*()-\u2018\u2019\u201c\u201d\u2014\u3001\u3002\u00a1\u00bf")
_UNSPACED = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")


def _words(text: str) -> list[str]:
    text = _DASHES.sub("-", unicodedata.normalize("NFKC", text).casefold())
    for pattern, symbol in _OPERATORS:
        text = pattern.sub(symbol, text)
    words = _WORD.findall(_UNSPACED.sub(r" \1 ", text))
    return [word for word in words if word not in _PUNCTUATION] or words


def _contains(reply: str, answer: str) -> bool:
    return f" {' '.join(_words(answer))} " in f" {' '.join(_words(reply))} "


MATCHES: Mapping[str, Callable[[str, str], bool]] = {
    "exact": lambda reply, answer: reply.strip() == answer.strip(),
    "normalised": lambda reply, answer: _words(reply) == _words(answer),
    "contains": _contains,
    "json": lambda reply, answer: as_json(answer) is not None and as_json(reply) == as_json(answer),
}


def check_score(evidence: Evidence) -> Iterator[Outcome]:
    rows = evidence.parse(ANSWERS, json_lines)
    if (score := score_so_far(evidence)) and len(rows) == score.total:
        errors = [f"Line {row['line']}: {row['error']}" for row in rows if row["error"]]
        template_matches = any(each.check.status == "pass" for each in check_template(evidence))
        outcome = judge_score(score, template_matches, errors[0] if errors else None)
        yield _judge_errors(rows, "server") or _judge_errors(rows, "client") or outcome


def _judge_errors(rows: Sequence[Mapping[str, Any]], blamed: str) -> Outcome | None:
    """A row that the server refuses only counts as wrong. A client's failure, or its rate limit, says nothing."""
    if not (lost := [row for row in rows if row.get("blamed") == blamed]):
        return None
    summary = (
        f"{len(lost)} of {len(rows)} rows failed on the {blamed}'s side. Line {lost[0]['line']}: {lost[0]['error']}"
    )
    hint = f"Read the server's log. {ANSWERS} has every error."
    return failed(NAME, "output", summary, hint) if blamed == "server" else undecided(NAME, summary)


def score_so_far(evidence: Evidence) -> Score | None:
    """Score the stored replies. Rows without a reply count as wrong. A scoring command's word is taken as stored."""
    if (scored := evidence.read(NAME, ScoredSet)) is None:
        return None
    server = recipe_of(evidence).server
    if not (server and (settings := server.held_out)):
        return None
    answered = [row for row in evidence.parse(ANSWERS, json_lines) if not row["error"]]
    right = sum(_is_right(row, settings.match) for row in answered)
    return score_of(settings, scored.filename, scored.sha256, total=scored.total, answered=len(answered), right=right)


def _is_right(row: Mapping[str, Any], match: str) -> bool:
    if row.get("calls") or row.get("called"):
        return are_same_calls(row["called"], row["calls"])
    return MATCHES[match](row["reply"], row["answer"]) if match in MATCHES else bool(row["right"])


def wilson(right: int, total: int) -> tuple[float, float]:
    centre = (right + _Z**2 / 2) / (total + _Z**2)
    reach = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return max(0.0, round(centre - reach, 4)), min(1.0, round(centre + reach, 4))


def score_of(settings: HeldOut, filename: str, sha256: str, *, total: int, answered: int, right: int) -> Score:
    return Score(
        filename=filename,
        sha256=sha256,
        match=settings.match,
        total=total,
        answered=answered,
        right=right,
        score=right / total,
        interval=wilson(right, total),
        expected=settings.expected,
        margin=settings.margin,
    )


def describe(score: Score) -> str:
    low, high = score.interval
    lost = f"; {score.total - score.answered} got no reply" if score.answered < score.total else ""
    return (
        f"{score.right} of {score.total} right, {score.score:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"and {score.expected:.1%} was expected{lost}"
    )


def judge_score(score: Score, template_matches: bool, first_error: str | None = None) -> Outcome:
    if score.answered and score.score >= score.expected - score.margin - _ROUNDING:
        return passed(NAME, describe(score))
    if score.answered and score.interval[1] >= score.expected:
        return undecided(NAME, f"{describe(score)}: lower, but the set is too small to tell that from chance")
    template = "The server applies the model's, but was that the one used in training, with this system prompt? "
    hint = (
        f"Suspect the chat template first. {template if template_matches else ''}"
        f"Then the quantization, server.held_out.tokens and server.held_out.match. {ANSWERS} has every reply."
    )
    lost, wrong = score.total - score.answered, score.answered - score.right
    if first_error and (lost >= wrong or score.right >= (score.expected - score.margin - _ROUNDING) * score.answered):
        hint = (
            f"{lost} of {score.total} requests failed. {first_error}. "
            f"If the rows do not fit the context, raise run.context (or the server's -c). {ANSWERS} has every error."
        )
    return failed(NAME, "output", f"the held-out score is too low: {describe(score)}", hint)
