"""Render a chat template without llama.cpp, in every way that a correct server might."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import islice, product
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from harness.system import process

_SCRIPT = Path(__file__).parent / "scripts/render_template.py"
_SECONDS = 30

DEFAULT, TOOL_USE = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"
"""A GGUF's keys. llama-server applies the second, if it is there, to a request with tools."""
Variables = Mapping[str, Any]

_THINKING: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True}, {"enable_thinking": False})
# What llama-server sets so that earlier turns keep their thinking.
HISTORY = {
    **dict.fromkeys(("preserve_reasoning", "preserve_thinking"), True),
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False),
}


class TemplateError(Exception):
    pass


def renderings(template: str, requests: Sequence[Variables], variables: Variables) -> list[list[str]]:
    """Return each request's distinct renderings, plainest first, and none if the template refuses it."""
    settings = list(_settings(datetime.now()))
    groups = render(template, [[{**setting, **variables, **request} for setting in settings] for request in requests])
    return [list(dict.fromkeys(text for text in group if text is not None)) for group in groups]


def render(template: str, groups: Sequence[Sequence[Variables]]) -> list[list[str | None]]:
    """Render each case of each group. One that the template refuses gives None, unless it refuses them all."""
    usual = {"now": datetime.now().isoformat(), "add_generation_prompt": True, "tools": None, "documents": None}
    with NamedTemporaryFile(prefix="llama-harness-") as file:
        job = Path(file.name)
        cases = [{**usual, **case} for group in groups for case in group]
        job.write_text(json.dumps({"template": template, "cases": cases}))
        done = process.run([sys.executable, "-P", _SCRIPT, job], timeout=_SECONDS)
        if not done.ok:
            raise TemplateError(f"it does not end within {_SECONDS} s" if done.stopped else done.last_line[:200])
        results = json.loads(job.read_text())
    if not any("text" in each for each in results):
        raise TemplateError(results[0]["error"])
    texts = (each.get("text") for each in results)
    return [list(islice(texts, len(group))) for group in groups]


def _settings(now: datetime) -> Iterator[dict[str, Any]]:
    # The server's date may be a day from ours. It passes its date to the template, which has its own default.
    for days, dated, history, thinking in product((0, -1, 1), (False, True), ({}, HISTORY), _THINKING):
        day = now + timedelta(days=days)
        dates = {"date_string": f"{day:%d %b %Y}", "datetime": f"{day:%b %d %Y}"} if dated else {}
        yield {"now": day.isoformat(), **dates, **history, **thinking}
