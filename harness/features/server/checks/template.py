"""Whether the server gives the model the prompt that its own template makes."""

import difflib
from collections.abc import Iterator, Sequence

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.results import Citation
from harness.schema.server import Message, Sample, TemplateComparison

NAME = "server.template"
DIFF, OBSERVED = "template.diff", "template"

SYSTEM_TEXT = "You sort letters for a post office."
_SYSTEM = {"role": "system", "content": SYSTEM_TEXT}
_USER = {"role": "user", "content": "Which caf\u00e9 opens at 7?"}
_TURNS = (
    {"role": "assistant", "content": "The one by the bridge."},
    {"role": "user", "content": "And at 9:30?\nList two."},
)
SAMPLES: dict[str, Sequence[Message]] = {
    "without a system message": (_USER,),
    "with a system message": (_SYSTEM, _USER),
    "of several turns": (_USER, *_TURNS),
    "of several turns with a system message": (_SYSTEM, _USER, *_TURNS),
}


def with_added_tokens(ids: list[int], bos: int | None) -> list[int]:
    """Return the ids with exactly one BOS token in front, if the model asks for one."""
    return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def diff(samples: Sequence[Sample]) -> list[str]:
    return [line for sample in samples if not sample.matches() for line in _diff(sample)]


def _diff(sample: Sample) -> Iterator[str]:
    served = sample.served
    if sample.counted is not None:
        yield f"A conversation {sample.name} has {len(sample.own[0].ids)} tokens, and {sample.counted} on the server."
        return
    own = max(
        sample.own, key=lambda each: difflib.SequenceMatcher(None, _lines(each.text), _lines(served.text)).ratio()
    )
    yield f"A conversation {sample.name}. - is the model's template, + is the server."
    if own.text != served.text:
        yield from list(difflib.unified_diff(_lines(own.text), _lines(served.text), n=1, lineterm=""))[3:]
    at = next(
        (n for n, (a, b) in enumerate(zip(own.ids, served.ids, strict=False)) if a != b),
        min(len(own.ids), len(served.ids)),
    )
    yield f"-ids from token {at}: {own.ids[at : at + 12]}"
    yield f"+ids from token {at}: {served.ids[at : at + 12]}"


def _lines(text: str) -> list[str]:
    return [repr(line)[1:-1] for line in text.splitlines(keepends=True)]


def check_template(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(OBSERVED, TemplateComparison)) is None:
        return
    if seen.whose is None:
        has_model = evidence.record.model is not None
        why = "the GGUF has no chat template, so the server may guess ChatML" if has_model else "no model was given"
        yield undecided(
            NAME, f"{why}; name {'' if has_model else 'one with --model, or '}the right template in server.template"
        )
    elif seen.error:
        yield undecided(NAME, f"Jinja cannot render {seen.whose} chat template: {seen.error}")
    else:
        yield judge_template(seen.samples, seen.whose)


def judge_template(samples: Sequence[Sample], whose: str) -> Outcome:
    if wrong := [sample.name for sample in samples if not sample.matches()]:
        summary = f"the server does not apply {whose} chat template: a conversation {wrong[0]} differs"
        hint = f"Drop --chat-template, --chat-template-file and --no-jinja, or convert the model again. See {DIFF}."
        if samples[0].counted is not None:
            hint = f"Start the server without --chat_format. See {DIFF}."
        evidence = (Citation(file=DIFF, line=n, text=text[:300]) for n, text in enumerate(diff(samples)[:12], start=1))
        return failed(NAME, "output", summary, hint, evidence)
    if not samples:
        return undecided(NAME, f"{whose} chat template renders none of the sample conversations")
    compared = "token ids" if samples[0].counted is None else "numbers of tokens"
    return passed(NAME, f"{len(samples)} conversations have the {compared} of {whose} chat template")
