"""The `server` section of a recipe."""

import ipaddress
import shlex
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from harness.schema.base import Frozen
from harness.schema.values import Count, Name, Scalar, Share, Text, lower, shaped

LOOPBACK = "127.0.0.1"
CLIENT_PORT = 8000
"""Where generated clients look for the server."""

Match = Literal["exact", "normalised", "contains", "json", "command"]


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _match(value: object) -> object:
    return "normalised" if lower(value) == "normalized" else lower(value)


Command = Annotated[tuple[Scalar, ...], BeforeValidator(_words, json_schema_input_type=list[str] | str)]


class HeldOut(Frozen):
    path: Text
    """A JSONL or CSV file: `messages`, or `question`, `answer` and optionally `context`."""
    expected: Share
    """The score that training reported, as 0.85 or 85%."""
    margin: Share = 0.05
    """How far below that the score may be."""
    match: Annotated[Match, BeforeValidator(_match)] = "normalised"
    command: Command = ()
    """For `match: command`. It gets a row and its reply as JSON on stdin, and exits 0 if right and 1 if wrong."""
    system_prompt: Text | None = None
    tokens: Count = 256
    """The most tokens for one reply."""


class ServerSettings(Frozen):
    host: Annotated[str, shaped(r"[\w.:][\w.:-]*", "is not a host name or an IP address")] = LOOPBACK
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """By default a free one, or 8000 with a client."""
    args: tuple[Scalar, ...] = ()
    """For llama-server alone, after run.args."""
    api_key_env: Name | None = None
    """The environment variable that holds the server's API key."""
    template: Text | None = None
    """A Jinja file with the template that the server must apply, where that is not the model's own."""
    held_out: HeldOut | None = None
    client: Command = ()
    """A command that takes `--conversation JSON` and prints the reply."""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
