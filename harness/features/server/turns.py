"""Sample turns of an assistant, and the text that a model must write for each, by its chat template alone."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from harness.models.template import DEFAULT, HISTORY, TOOL_USE, Variables, render
from harness.schema.parser import Turn
from harness.schema.server import Message

QUESTION, PURPOSE, RESULT = "When does it open?", "Look up the opening hours of a shop.", "From 7 until noon."
ASKED = {"role": "user", "content": QUESTION}
_REPLY, _THOUGHT = "The caf\u00e9 opens at 7.\nCome early.", "They ask about the hours."
_NAME, _ARGUMENTS = "find_hours", {"shop": "Caf\u00e9 du Pont", "day": 3}
_PROPERTIES = {
    "shop": {"type": "string", "description": "Its name."},
    "day": {"type": "integer", "description": "Of the week."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": _NAME, "description": PURPOSE, "parameters": _PARAMETERS}}]
_JSON = json.dumps(_ARGUMENTS, ensure_ascii=False)
_CALLS = ({"name": _NAME, "arguments": _JSON},)
TURNS = {
    "a reply": Turn(content=_REPLY),
    "reasoning": Turn(content=_REPLY, reasoning=_THOUGHT),
    "a tool call": Turn(calls=_CALLS),
    "a tool call after reasoning": Turn(reasoning=_THOUGHT, calls=_CALLS),
}
_THINKS = re.compile(r"<[\w:|]*think>")
_SYMBOL = re.compile(r"<[^<>\s]*>|\S")


@dataclass(frozen=True)
class Script:
    name: str
    cue: tuple[str, ...]
    """The end of the prompt that it follows."""
    text: str


def forms_of_call(ids: Sequence[str] = ("call00001",)) -> Iterator[Message]:
    """Templates differ in the form that they take. The last one is the form that clients send."""
    for id_, arguments, content in product(ids, (_ARGUMENTS, _JSON), ("", None)):
        call = {"id": id_, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        yield {"role": "assistant", "content": content, "tool_calls": [call]}


def result_of(call: Message) -> Message:
    return {"role": "tool", "content": RESULT, "name": _NAME, "tool_call_id": call["tool_calls"][0]["id"]}


def cue_of(prompt: str) -> tuple[str, ...]:
    return tuple(_SYMBOL.findall(prompt.rpartition(QUESTION)[2]))


def scripts_of(templates: Mapping[str, str], variables: Variables) -> list[Script]:
    """Return a script for each turn that the templates show, with thinking on and off. Raises `TemplateError`."""
    scripts = []
    for template in dict.fromkeys(templates.values()):
        turns = [
            (name, {**HISTORY, "enable_thinking": thinks, **variables, "tools": TOOLS if turn.calls else None})
            for (name, turn), thinks in product(TURNS.items(), (True, False))
            if template == templates.get(TOOL_USE if turn.calls else DEFAULT, templates[DEFAULT])
        ]
        groups = render(template, [list(_cases(TURNS[name], given)) for name, given in turns])
        for (name, _), (prompt, *wholes) in zip(turns, groups, strict=True):
            if prompt and (PURPOSE in prompt or not TURNS[name].calls):
                scripts += [each for whole in wholes if whole and (each := _script(name, prompt, whole, template))][:1]
    # Where nothing marks the start of a thought, no parser can tell a bare reply from an unfinished thought.
    thinking = {each.cue for each in scripts if each.text.startswith(_THOUGHT)}
    clear = (each for each in reversed(scripts) if not (each.cue in thinking and each.text.startswith(_REPLY)))
    return list({(each.name, each.cue): each for each in clear}.values())


def _cases(turn: Turn, variables: Variables) -> Iterator[Variables]:
    """The prompt, and then the whole conversation in each form."""
    yield {**variables, "messages": [ASKED]}
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning) if turn.reasoning else {}
    # Some templates name the function only through the call's id.
    calls = forms_of_call(("call00001", f"functions.{_NAME}:0"))
    for message in calls if turn.calls else [{"role": "assistant", "content": turn.content}]:
        yield {**variables, "messages": [ASKED, message | thought], "add_generation_prompt": False}


def _script(name: str, prompt: str, whole: str, template: str) -> Script | None:
    """Return what follows the prompt in the whole conversation, if that holds the turn."""
    if QUESTION not in prompt or QUESTION not in whole:
        return None
    meant = TURNS[name]
    text = _continuation(prompt, whole, template, bool(meant.reasoning))
    parts = [meant.content, meant.reasoning, *((_NAME, "du Pont") if meant.calls else ())]
    # A template that gets a form which it does not take prints it as Python does, or quotes it twice.
    is_misformed = str(_ARGUMENTS) in text or '\\"shop' in text
    return Script(name, cue_of(prompt), text) if all(part in text for part in parts) and not is_misformed else None


def _continuation(prompt: str, whole: str, template: str, thinks: bool) -> str:
    """Return "" if the turn cannot follow. Many prompts begin or end a thought that a finished turn leaves out."""
    cue = cue_of(prompt)
    text, left = _after(cue, whole.rpartition(QUESTION)[2])
    text = text.removeprefix(prompt[len(prompt.rstrip()) :])
    end = cue[-1].replace("<", "</") if cue and _THINKS.fullmatch(cue[-1]) else None
    if end and end in template and (left == cue[-1:] or not (left or end in text)):  # begun with a tag
        return _THOUGHT + end + text.lstrip().removeprefix(end) if thinks and _THOUGHT not in text else ""
    if not left:
        return text
    if left[-1].startswith("</"):  # ended
        return "" if thinks else text.removeprefix(left[-1])
    is_begun_with_words = "<" not in "".join(left)
    return text if is_begun_with_words and text.startswith(_THOUGHT) else ""


def _after(cue: tuple[str, ...], text: str) -> tuple[str, tuple[str, ...]]:
    """Return the text after as much of the cue as it has, and the rest of the cue."""
    last = ""
    while cue and text.lstrip().startswith(cue[0]):
        text, last, cue = text.lstrip().removeprefix(cue[0]), cue[0], cue[1:]
    # Some templates put instructions after the last turn, whoever's it is. They are no part of it.
    if len(cue) > 2 and cue[-1].startswith("<") and cue[-1] in text:
        return text.partition(cue[-1])[2].partition(last + cue[0])[0], ()
    return text, cue
