"""Hold llama.cpp's system-wide config file to the rules of a recipe.

No flag turns the file off, so it applies to every process, the canary's included.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.errors import UsageError
from harness.recipe import rules
from harness.redaction import Secrets, hide_settings
from harness.schema.build import Image
from harness.schema.recipe import Recipe

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

_MAX_BYTES = 1 << 20
_HEADER = re.compile(r"\[([^\]]*)\][ \t]*(?:[;#].*)?")
_SETTING = re.compile(r"([A-Za-z_][A-Za-z0-9_.-]*)[ \t]*=([^;#]*)(?:[;#].*)?")
_APPLIED_SECTIONS = ("*", "default", "")
# Any other key is refused, because a list of harmful keys would miss those that llama.cpp adds later.
_ALLOWED = {
    # The canary's run takes these over from the recipe.
    *("dev", "device", "sm", "split-mode", "ts", "tensor-split", "mg", "main-gpu", "t", "threads"),
    # The harness's command line overrides these.
    *("c", "ctx-size", "n", "predict", "n-predict", "temp", "temperature", "s", "seed"),
    *("ngl", "gpu-layers", "n-gpu-layers", "fit", "jinja", "offline"),
    # These change speed and memory use. They cannot dictate an answer, and the placement check sees their effect.
    *("fa", "flash-attn", "b", "batch-size", "batch", "ub", "ubatch-size", "ubatch", "tb", "threads-batch"),
    *("ctk", "cache-type-k", "ctv", "cache-type-v", "mlock", "mmap", "no-mmap", "lm", "load-mode", "numa", "prio"),
    *("np", "parallel", "n-parallel", "cram", "cache-ram", "cb", "cont-batching"),
    # These concern only downloads and the server's HTTP side.
    *("hft", "hf-token", "api-key", "api-key-file", "ssl-key-file", "ssl-cert-file", "a", "alias", "to", "timeout"),
    *("threads-http", "metrics", "slots", "no-slots", "props", "webui", "no-webui", "ui", "no-ui"),
    *("endpoint-metrics", "endpoint-slots", "endpoint-props"),
}
_HINT = "Remove these lines, or move them under a section other than [*] and [default]. Use run.args for one recipe."


@dataclass(frozen=True)
class SystemConfig:
    """A config file that breaks no rule."""

    path: Path
    text: str
    """The file's content without secrets, to store beside the record."""
    files: tuple[Path, ...]
    """The existing files that its settings name."""
    secrets: Secrets
    """Its secrets, which llama.cpp may print."""


class Setting(NamedTuple):
    line: int
    key: str | None
    """`None` for a line that is neither a setting, a header nor a comment."""
    value: str = ""


def check_system_config(recipe: Recipe, path: Path | None = None) -> SystemConfig | None:
    """Read and check the system's config file. Return `None` if there is none.

    Raises `UsageError`, which names each line that is not allowed.
    """
    text = _read(path or SYSTEM_CONFIG)
    if text is None:
        return None
    settings = list(applied_settings(text))
    if refused := [f"{SYSTEM_CONFIG}:{each.line}: {why}" for each in settings if (why := _refusal(each, recipe))]:
        raise UsageError("\n".join(refused), _HINT)
    secrets = Secrets.among([{each.key: each.value} for each in settings if each.key], ())
    named = {Path(each.value) for each in settings if each.value.startswith("/") and os.path.isfile(each.value)}  # noqa: PTH113
    return SystemConfig(SYSTEM_CONFIG, secrets.hide(hide_settings(text)), tuple(sorted(named)), secrets)


def check_image(recipe: Recipe, image: Image, config: Path) -> None:
    """An image's config file and variables apply to every process too. `config` is a copy of that file."""
    check_system_config(recipe, config)
    # The harness's command line overrides the address and the model.
    overridden = ("LLAMA_ARG_HOST", "LLAMA_ARG_PORT", "LLAMA_ARG_MODEL", *recipe.run.env)
    for name, value in image.env.items():
        applies = name.startswith("LLAMA_ARG_") and name not in overridden
        if applies and (why := _refusal(Setting(0, name, value), recipe)):
            raise UsageError(f"{image.name} sets {name}: {why}", "Take the variable out of the image.")


def applied_settings(text: str) -> Iterator[Setting]:
    """Yield the settings that llama.cpp applies to every model, and the lines that it cannot parse.

    Indented keys, and settings that a later line or section replaces, count as applied.
    """
    applies = True
    for number, raw in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = raw.strip(" \t")
        if header := _HEADER.fullmatch(line):
            applies = header[1].strip(" \t") in _APPLIED_SECTIONS
        elif setting := _SETTING.fullmatch(line):
            if applies and setting[1] != "version":
                yield Setting(number, setting[1], setting[2].strip(" \t"))
        elif line and line[0] not in ";#":
            yield Setting(number, None)


def _read(path: Path) -> str | None:
    if not os.path.exists(path):  # noqa: PTH110 (like llama.cpp, it takes any error for absence)
        return None
    try:
        if path.is_file() and path.stat().st_size <= _MAX_BYTES:
            return path.read_bytes().decode(errors="replace")
        why = f"not a regular file of at most {_MAX_BYTES >> 20} MiB"
    except OSError as error:
        why = error.strerror or str(error)
    raise UsageError(f"{path}: {why}", "llama.cpp reads this file on every start. Make it readable, or remove it.")


def _refusal(setting: Setting, recipe: Recipe) -> str | None:
    """Return why a setting is not allowed, or `None` if it is. The value is never quoted: it may be a secret."""
    if setting.key is None:
        return "not `key = value`, a [section] or a comment"
    name = setting.key
    if re.fullmatch("[A-Z_]+", name) and "_" in name:
        name = re.sub("^LLAMA_(ARG_)?", "", name).lower().replace("_", "-")
    known = set(rules.contradictions(recipe))
    for flag in (f"--{name}", f"-{name}"):
        for mistake in rules.contradictions(recipe.with_run(args=(*recipe.run.args, flag, setting.value))):
            # The rule about the canary advises using another model, which would not help here.
            if mistake not in known and flag in mistake.text and mistake.key != ("run",):
                return mistake.text
    if name not in _ALLOWED:
        return f"{setting.key} is not allowed here: it would also apply to the canary, and could change its answer"
    return None
