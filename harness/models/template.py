"""Render a chat template without llama.cpp, in every way that a correct server might."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from harness.schema.server import Message
from harness.system import process

_SCRIPT = Path(__file__).parent / "scripts/render_template.py"
_SECONDS = 30

_THINKING: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": True}, {"enable_thinking": False})
# What llama-server sets so that earlier turns keep their thinking.
_HISTORY = {
    **dict.fromkeys(("preserve_reasoning", "preserve_thinking"), True),
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False),
}


class TemplateError(Exception):
    pass


def renderings(
    template: str, conversations: Sequence[Sequence[Message]], variables: Mapping[str, Any]
) -> list[list[str]]:
    """Return each conversation's distinct renderings, plainest first, and none if the template refuses it."""
    settings = list(_settings(datetime.now()))
    fixed = {**variables, "add_generation_prompt": True, "tools": None, "documents": None}
    cases = [{**setting, **fixed, "messages": messages} for messages in conversations for setting in settings]
    with NamedTemporaryFile(prefix="llama-harness-") as file:
        job = Path(file.name)
        job.write_text(json.dumps({"template": template, "cases": cases}))
        done = process.run([sys.executable, "-P", _SCRIPT, job], timeout=_SECONDS)
        if not done.ok:
            raise TemplateError(f"it does not end within {_SECONDS} s" if done.stopped else done.last_line[:200])
        results = json.loads(job.read_text())
    if not any("text" in each for each in results):
        raise TemplateError(results[0]["error"])
    groups = (results[start : start + len(settings)] for start in range(0, len(results), len(settings)))
    return [list(dict.fromkeys(each["text"] for each in group if "text" in each)) for group in groups]


def _settings(now: datetime) -> Iterator[dict[str, Any]]:
    # The server's date may be a day from ours. It passes its date to the template, which has its own default.
    for days, dated, history, thinking in product((0, -1, 1), (False, True), ({}, _HISTORY), _THINKING):
        day = now + timedelta(days=days)
        dates = {"date_string": f"{day:%d %b %Y}", "datetime": f"{day:%b %d %Y}"} if dated else {}
        yield {"now": day.isoformat(), **dates, **history, **thinking}
