"""Render sample conversations with the model's chat template, and have the server render them too."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from harness.checks.server import template
from harness.checks.server.template import SAMPLES, SYSTEM_TEXT
from harness.models.template import TemplateError, renderings
from harness.schema.server_observations import Prompt, Props, Sample, TemplateComparison
from harness.steps.server.session import Session
from harness.system import files


def compare_template(session: Session) -> None:
    compared = _compare(session)
    session.folder.write(template.OBSERVED, compared)
    if lines := template.diff(compared.samples):
        files.write_text(session.folder.path(template.DIFF), "\n".join([*lines, ""]))


def _compare(session: Session) -> TemplateComparison:
    sources = {
        "the recipe's": session.inputs.template,
        "the original's": session.original.template if session.original else None,
        "the model's": session.model.headers[0].text("tokenizer.chat_template") if session.model else None,
    }
    whose, text = next(((whose, text) for whose, text in sources.items() if text), (None, None))
    if text is None:
        return TemplateComparison(whose=None)
    try:
        texts = renderings(text, list(SAMPLES.values()), _variables(session))
    except TemplateError as error:
        return TemplateComparison(whose=whose, error=str(error))
    return TemplateComparison(whose=whose, samples=tuple(_samples(session, texts)))


def _variables(session: Session) -> dict[str, Any]:
    props = session.endpoint.field(Props, "/props")
    variables: dict[str, Any] = {}
    for name in ("bos_token", "eos_token"):
        own = session.model.headers[0].number(f"tokenizer.ggml.{name}_id") if session.model else None
        fallback = getattr(props, name) if own is None else session.endpoint.piece(own)
        variables[name] = (getattr(session.original, name) or "") if session.original else fallback
    recipe = session.recipe
    for flag, value in pairwise((*recipe.run.args, *(recipe.server.args if recipe.server else ()))):
        if flag.replace("_", "-") == "--chat-template-kwargs":
            with suppress(ValueError, TypeError):
                variables |= json.loads(value)
        elif flag.replace("_", "-") == "--reasoning-effort":
            variables |= dict.fromkeys(("reasoning_effort", "reasoning_strength"), value)
    return variables


def _samples(session: Session, texts: list[list[str]]) -> Iterator[Sample]:
    tokenize = session.endpoint.tokenize
    asks_for_bos = session.model.headers[0].metadata.get("tokenizer.ggml.add_bos_token") if session.model else None
    added = tokenize("", add_special=True)
    bos = session.model.headers[0].number("tokenizer.ggml.bos_token_id") if session.model and asks_for_bos else None
    bos = added[0] if added and asks_for_bos is None else bos
    for (name, messages), own in zip(SAMPLES.items(), texts, strict=True):
        # Where a template has no place for a system message, the server moves it into the user's.
        if own and (messages[0]["role"] != "system" or SYSTEM_TEXT in own[0]):
            prompt = session.endpoint.apply_template(messages)
            wanted = tuple(Prompt(text=text, ids=template.with_added_tokens(tokenize(text), bos)) for text in own)
            yield Sample(name=name, own=wanted, served=Prompt(text=prompt, ids=tokenize(prompt, add_special=True)))
