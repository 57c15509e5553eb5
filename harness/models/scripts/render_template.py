"""A script: render a chat template the way transformers does. Its argument is a JSON file, which gets the results.

A template is a program from an untrusted file, so it runs in Jinja's sandbox, in a process with limits.
"""

import json
import resource
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

_MOST_BYTES = 1 << 30
_MOST_CHARACTERS = 100_000


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _render(template: Template, variables: dict[str, Any]) -> dict[str, str]:
    try:
        now = datetime.fromisoformat(variables["now"])
        given = {name: value for name, value in variables.items() if name != "now"}
        return {"text": template.render(given, strftime_now=now.strftime)[:_MOST_CHARACTERS]}
    except Exception as error:  # whatever the template does
        if None in variables.values():  # a template that needs tools can loop over undefined ones, but not over None
            return _render(template, {name: value for name, value in variables.items() if value is not None})
        return {"error": f"{error!r:.200}"}


def main(path: Path) -> None:
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    job = json.loads(path.read_text())
    extensions: list[Any] = [_Generation, "jinja2.ext.loopcontrols"]
    # Unlike transformers, and like llama.cpp, this lets a template change a list.
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    jinja.filters["tojson"] = _to_json
    template = jinja.from_string(job["template"], globals={"raise_exception": _refuse})
    path.write_text(json.dumps([_render(template, variables) for variables in job["cases"]]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
