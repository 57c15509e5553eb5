"""Render sample conversations with the model's chat template, and have the server render them too."""

import html
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from harness.features.server.checks import template
from harness.features.server.checks.template import SAMPLES, SYSTEM_TEXT
from harness.features.server.session import Session
from harness.features.server.turns import ASKED, PURPOSE, RESULT, TOOLS, forms_of_call, result_of
from harness.llama_flags import TEMPLATE, as_flag
from harness.models.header import read_token
from harness.models.template import DEFAULT, TOOL_USE, TemplateError, Variables, renderings
from harness.parsers.server_answers import RequestError
from harness.programs.endpoint import BindingEndpoint
from harness.schema.recipe import Recipe
from harness.schema.server import Prompt, Props, Sample, TemplateComparison
from harness.system import files


def compare_template(session: Session) -> None:
    compared = compare_prompts(session)
    session.folder.write(template.OBSERVED, compared)
    if lines := template.diff(compared.samples):
        files.write_text(session.folder.path(template.DIFF), "\n".join([*lines, ""]))


def compare_prompts(session: Session) -> TemplateComparison:
    is_changed = "template" in session.recipe.model.accept_changes
    header = session.model and session.model.headers[0]
    sources = {
        "the recipe's": session.inputs.template,
        "the original's": session.original.template if session.original and not is_changed else None,
        "the model's": header.text(DEFAULT) or header.text(TOOL_USE) if header else None,
    }
    whose, text = next(((whose, text) for whose, text in sources.items() if text), (None, None))
    if text is None:
        return TemplateComparison(whose=None)
    try:
        variables = _variables(session)
        texts = renderings(text, [{"messages": each} for each in SAMPLES.values()], variables)
    except TemplateError as error:
        return TemplateComparison(whose=whose, error=str(error))
    bos = _wanted_bos(session)
    samples = (*_samples(session, texts, bos), *_samples_with_tools(session, text, variables, bos))
    return TemplateComparison(whose=whose, samples=samples)


def _variables(session: Session) -> dict[str, Any]:
    tokens = {name: _special_token(session, name) for name in ("bos_token", "eos_token")}
    return tokens | variables_of(session.recipe)


def variables_of(recipe: Recipe) -> dict[str, Any]:
    """What the server's arguments and variables pass to the template."""
    variables: dict[str, Any] = {}
    for word, value in (*recipe.run.env.items(), *pairwise(recipe.server_words)):
        if as_flag(word) == "--chat-template-kwargs":
            with suppress(ValueError, TypeError):
                variables |= json.loads(value)
        elif as_flag(word) == "--reasoning-effort" and value != "default":
            variables |= dict.fromkeys(("reasoning_effort", "reasoning_strength"), value)
    return variables


def _special_token(session: Session, name: str) -> str:
    if session.original and name.removesuffix("_token") not in session.recipe.model.accept_changes:
        return getattr(session.original, name) or ""
    own = session.model.headers[0].number(f"tokenizer.ggml.{name}_id") if session.model else None
    if isinstance(session.endpoint, BindingEndpoint):  # it gives no text for a special token
        return read_token(session.model.path, own) if session.model and own is not None else ""
    return getattr(session.endpoint.field(Props, "/props"), name) if own is None else session.endpoint.piece(own)


def _wanted_bos(session: Session) -> int | None:
    asks_for_bos = session.model.headers[0].metadata.get("tokenizer.ggml.add_bos_token") if session.model else None
    added = session.endpoint.tokenize("", add_special=True)
    bos = session.model.headers[0].number("tokenizer.ggml.bos_token_id") if session.model and asks_for_bos else None
    return added[0] if added and asks_for_bos is None else bos


def _samples(session: Session, texts: list[list[str]], bos: int | None) -> Iterator[Sample]:
    tokenize = session.endpoint.tokenize
    for (name, messages), own in zip(SAMPLES.items(), texts, strict=True):
        # Where a template has no place for a system message, the server moves it into the user's.
        if own and (messages[0]["role"] != "system" or SYSTEM_TEXT in own[0]):
            wanted = tuple(Prompt(text=text, ids=template.with_added_tokens(tokenize(text), bos)) for text in own)
            if isinstance(session.endpoint, BindingEndpoint):
                # Like transformers, the binding adds no BOS token to what the template gives.
                wanted += tuple(Prompt(text=text, ids=tokenize(text)) for text in own)
                yield Sample(
                    name=name,
                    own=wanted,
                    served=Prompt(text="", ids=[]),
                    counted=session.endpoint.count_prompt(messages),
                )
                continue
            prompt = session.endpoint.apply_template(messages)
            yield Sample(name=name, own=wanted, served=Prompt(text=prompt, ids=tokenize(prompt, add_special=True)))


def _samples_with_tools(session: Session, text: str, variables: Variables, bos: int | None) -> Iterator[Sample]:
    """Whether a server takes tools at all is for the check of tools to say, so a refusal gives no sample."""
    endpoint, header = session.endpoint, session.model and session.model.headers[0]
    recipe = session.recipe
    if (named := header and header.text(TOOL_USE)) and not TEMPLATE.values(recipe.server_words, recipe.run.env):
        if session.inputs.template:  # a flag that is not known here may have replaced both of the model's
            return
        text = named
    if (
        isinstance(endpoint, BindingEndpoint)
        or "tools" not in text
        or (recipe.server and "tools" in recipe.server.unchecked)
    ):
        return
    forms = [{"messages": [ASKED, call, result_of(call)], "tools": TOOLS} for call in forms_of_call()]
    try:
        texts = [each for group in renderings(text, forms, variables) for each in group]
        texts += list(map(html.unescape, texts))  # Jinja escapes what is added to a `safe` text, and llama.cpp does not
        if not (own := [each for each in dict.fromkeys(texts) if PURPOSE in each and RESULT in each]):
            return
        prompt = endpoint.field(str, "/apply-template", forms[-1], ["prompt"])
    except TemplateError:
        return
    except RequestError as error:
        if error.status:
            return
        raise
    wanted = (Prompt(text=each, ids=template.with_added_tokens(endpoint.tokenize(each), bos)) for each in own)
    served = Prompt(text=prompt, ids=endpoint.tokenize(prompt, add_special=True))
    yield Sample(name="with a tool, its call and its result", own=tuple(wanted), served=served)
