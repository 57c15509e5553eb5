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
_SYMBOL = re.compile(r"<[^<>\s]*>|\S")


@dataclass(frozen=True)
class Script:
    name: str
    cue: tuple[str, ...]
    """The end of the prompt that it follows."""
    text: str


def forms_of_call(ids: Sequence[str] = ("call00001",)) -> Iterator[Message]:
    """Templates differ in the form that they take. The last is the one that clients send."""
    for id_, arguments, content in product(ids, (_ARGUMENTS, _JSON), (None, "")):
        call = {"id": id_, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        yield {"role": "assistant", "content": content, "tool_calls": [call]}


def result_of(call: Message) -> Message:
    return {"role": "tool", "content": RESULT, "name": _NAME, "tool_call_id": call["tool_calls"][0]["id"]}


def cue_of(prompt: str) -> tuple[str, ...]:
    return tuple(_SYMBOL.findall(prompt.rpartition(QUESTION)[2]))


def scripts_of(templates: Mapping[str, str], variables: Variables) -> list[Script]:
    """Return the scripts with thinking on, and then off. Raises `TemplateError`."""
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
    return list({(each.name, each.cue): each for each in reversed(scripts)}.values())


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
    cue, meant, text = cue_of(prompt), TURNS[name], whole.rpartition(QUESTION)[2]
    left = list(cue)
    while left and text.lstrip().startswith(left[0]):
        text = text.lstrip().removeprefix(left.pop(0))
    text = text.removeprefix(prompt[len(prompt.rstrip()) :])
    # Many templates begin a thought in the prompt, and leave it out of a finished turn.
    if len(left) == 1 and (end := left[0].replace("<", "</")) != left[0] and end in template:
        text = (meant.reasoning and text and _THOUGHT + end + text.lstrip().removeprefix(end)) if _THOUGHT not in text else ""
    elif left and (meant.reasoning or not left[-1].startswith("</")):
        return None
    parts = [meant.content, meant.reasoning, *((_NAME, str(_ARGUMENTS["shop"])) if meant.calls else ())]
    is_misformed = str(_ARGUMENTS) in text or json.dumps(_JSON, ensure_ascii=False) in text
    return Script(name, cue, text) if all(part in text for part in parts) and not is_misformed else None
