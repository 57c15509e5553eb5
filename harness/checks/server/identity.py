"""Whether a server shows the model and the build that it should."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from pydantic import BaseModel

from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.parsers.lines import Log, any_of, scan

NAME, ADAPTERS = "server.identity", "server.adapters"

_LISTENING = r"listening on https?://\S+:(\d{1,5})\b"
_SHUTDOWN = r"(?:srv +|main: ).{0,40}cleaning up before exit"


class Props(BaseModel):
    """The part of /props that is used."""

    model_path: str
    build_info: str = ""
    bos_token: str = ""
    eos_token: str = ""


class Meta(BaseModel):
    """The same of a model in /v1/models."""

    n_vocab: int
    size: int


class Adapter(BaseModel):
    """An entry of /lora-adapters."""

    path: str
    scale: float


@dataclass(frozen=True)
class Wanted:
    filename: str
    n_vocab: int | None
    tensor_bytes: int
    same_file: bool | None
    """Whether the server's file is the hashed one. Null if that cannot be seen from here."""


def judge_identity(props: Props, meta: Meta, wanted: Wanted | None, commit: str | None) -> Outcome:
    shown = f"{props.model_path} and build {props.build_info or 'unknown'}"
    built_from = props.build_info.rpartition("-")[2]
    if commit and not (len(built_from) >= 7 and commit.startswith(built_from)):
        summary = f"the server is build {props.build_info or 'unknown'}, not commit {commit[:12]}"
        return failed(NAME, "runtime-environment", summary, "Check the URL, or give the server's own --pin.")
    if wanted is None:
        return undecided(NAME, f"it shows {shown}; give --model to hold it to a file")
    if why := _difference(meta, wanted):
        summary = f"the server serves {props.model_path}, which is not {wanted.filename}: {why}"
        return failed(NAME, "model-file", summary, "Check the URL and its port, and the server's -m.")
    if wanted.same_file:
        return passed(NAME, f"it shows {shown}; that file has the model's hash")
    # A fine-tuned model has the sizes of its base, so the name is all that can tell them apart.
    if PureWindowsPath(props.model_path).name != wanted.filename:
        return undecided(
            NAME, f"it shows {shown}, with the model's sizes under another name, and cannot be hashed here"
        )
    return passed(NAME, f"it shows {shown}, with the model's name and sizes; that file cannot be hashed from here")


def _difference(meta: Meta, wanted: Wanted) -> str | None:
    if wanted.same_file is not None:
        return None if wanted.same_file else "its hash differs"
    if wanted.n_vocab not in (None, meta.n_vocab):
        return f"it has {meta.n_vocab} tokens, not {wanted.n_vocab}"
    if meta.size != wanted.tensor_bytes:
        return f"its tensors have {meta.size:,} bytes, not {wanted.tensor_bytes:,}"
    return None


def changed_since_start(name: str, path: str) -> Outcome:
    return undecided(name, f"{path} has changed since the server started, so it may serve another file: restart it")


def judge_adapters(loaded: Sequence[Adapter], named: Collection[str]) -> Outcome | None:
    """None if no adapter is applied or wanted."""
    scales = {each.path: each.scale for each in loaded if each.scale}
    if strange := [path for path in scales if path not in named]:
        summary = f"the server applies the LoRA adapter {strange[0]}, which the recipe does not name"
        return failed(ADAPTERS, "model-file", summary, "Start it without, or add --lora and its path to server.args.")
    if missing := [path for path in named if all(each.path != path for each in loaded)]:
        summary = f"the server has not loaded the LoRA adapter {missing[0]}"
        return failed(ADAPTERS, "model-file", summary, "Check the URL, and the server's --lora.")
    if idle := [path for path in named if path not in scales]:
        return undecided(ADAPTERS, f"{idle[0]} has the scale 0, so these checks run without it")
    applied = ", ".join(f"{path} at scale {scale:g}" for path, scale in scales.items())
    return passed(ADAPTERS, f"it applies {applied}") if scales else None


def sign_of_another_server(log: Log, load_line: int, port: int | None) -> str | None:
    """What shows that a log is not that of a running server. `port` is the one it is known to have bound."""
    logged_port = None
    for line in scan(log, any_of((_LISTENING, _SHUTDOWN))):
        if match := re.search(_LISTENING, line.text):
            logged_port = int(match[1])
        elif line.number > load_line and re.search(_SHUTDOWN, line.text):
            return f"shows a shutdown on line {line.number}"
    if port in (None, logged_port):
        return None
    return f"shows port {logged_port}, not {port}" if logged_port else "does not show the server listening"
