"""Files and results that the harness makes from a model, cached by their inputs and checked before reuse."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from harness.errors import PrerequisiteError
from harness.schema.model import LineageStep
from harness.system import cache, files, locks
from harness.system.progress import Progress

_ONLY_FOR_CONVERTING = ("torch", "transformers", "tokenizers", "sentencepiece")
PACKAGES = (*_ONLY_FOR_CONVERTING, "protobuf", "numpy")
"""What the converter runs with, and whatever else reads original weights."""

_STAMP, _FILES = "step.json", "files"
_SPARE_BYTES = 64 << 20

Result = TypeVar("Result", bound=BaseModel)


@dataclass(frozen=True)
class Made:
    folder: Path
    step: LineageStep

    @property
    def first(self) -> Path:
        return self.folder / min(self.step.outputs)


Make = Callable[[Path], dict[str, str] | None]
"""Fills a folder, and may return the versions of packages."""
Accept = Callable[[Path, dict[str, str]], None]
"""Takes that folder and the hashes of its files, and raises if they must not be kept."""


@contextmanager
def made(step: LineageStep, make: Make, progress: Progress, accept: Accept | None = None) -> Iterator[Made]:
    """Yield the step's files, making them unless they are cached. `clean` skips them until the block ends."""
    key = hashlib.sha256(json.dumps(step.model_dump(), sort_keys=True).encode()).hexdigest()
    entry = cache.entry("derived", f"{step.step}-{key[:24]}")
    folder = entry / _FILES
    with cache.using(entry):
        with cache.making(entry, progress):
            done = _proven(entry, step, progress)
            if done is None:
                # An old stamp is kept for now: it proves nothing by itself, and tells `clean` which files we wrote.
                with locks.share_host(progress):
                    done = _make(folder, step, make, accept, progress)
                files.write_text(entry / _STAMP, done.model_dump_json(indent=2))
        yield Made(folder, done)


def _make(folder: Path, step: LineageStep, make: Make, accept: Accept | None, progress: Progress) -> LineageStep:
    scratch = folder.with_name("unfinished")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        packages = make(scratch) or {}
        names = sorted(str(path.relative_to(scratch)) for path in scratch.rglob("*") if path.is_file())
        outputs = hash_files(scratch, names, progress)
        if accept:
            accept(scratch, outputs)
        # File by file, so that a file which a user added is kept.
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):  # not empty
            folder.parent.rmdir()
    return step.model_copy(update={"packages": packages, "outputs": outputs})


def _read_stamp(entry: Path) -> LineageStep | None:
    with suppress(OSError, ValidationError):
        return LineageStep.model_validate_json((entry / _STAMP).read_bytes())
    return None


def _proven(entry: Path, step: LineageStep, progress: Progress) -> LineageStep | None:
    done = _read_stamp(entry)
    if not (done and done.outputs and done.model_copy(update={"packages": {}, "outputs": {}}) == step):
        return None
    if done.packages and (changed := changed_packages(done.packages)):
        progress.notice(f"{min(done.outputs)} was made with another version of {changed[0]}. Making it again.")
        return None
    with suppress(OSError):
        return done if hash_files(entry / _FILES, done.outputs, progress) == done.outputs else None
    return None


def installed_packages() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    return {name: each.version for name, each in found.items() if each}


def changed_packages(used: Mapping[str, str]) -> list[str]:
    """Return the installed packages that differ from those used. Without the converter's own, none has changed."""
    installed = installed_packages()
    if installed.keys().isdisjoint(_ONLY_FOR_CONVERTING):
        return []
    return [name for name, version in installed.items() if version != used.get(name)]


def own_files(entry: Path) -> set[Path]:
    """Return the files that the harness wrote in a cache entry."""
    outputs = step.outputs if (step := _read_stamp(entry)) else ()
    return {entry / _STAMP, *(entry / "unfinished").rglob("*"), *(entry / _FILES / name for name in outputs)}


def describe(entry: Path) -> str | None:
    """Return the name of a cache entry's model, for `clean`'s listing."""
    if step := _read_stamp(entry):
        return step.repository or min(step.inputs if step.step == "unpack" else step.outputs, default=None)
    return None


def hash_files(folder: Path, names: Iterable[str], progress: Progress) -> dict[str, str]:
    return {name: hash_shown(folder / name, progress) for name in names}


def hash_shown(path: Path, progress: Progress) -> str:
    size = path.stat().st_size
    if size < 64 << 20:
        return files.sha256(path)
    with progress.step(f"Hashing {path.name}") as advance:
        return files.sha256(path, lambda done: advance(done, size))


def need_room(folder: Path, size: int, purpose: str, setting: str = "LLAMA_HARNESS_CACHE") -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < size + _SPARE_BYTES:
        raise PrerequisiteError(
            f"{purpose} needs {(size + _SPARE_BYTES) >> 20:,} MiB, and {existing} has {free >> 20:,} MiB free",
            f"Free some space, as with `llama-harness clean`, or set {setting} to another disk.",
        )


def remembered(kind: type[Result], inputs: object, code: Iterable[str], compute: Callable[[], Result]) -> Result:
    """Cache a result that takes long, and depends only on hashed files and on packages.

    `inputs` is JSON data. `code` names the modules that compute the result, by their paths within the package.
    """
    package = Path(__file__).parent.parent
    hashes = [files.sha256(package / name) for name in code]
    key = json.dumps([kind.__name__, inputs, hashes, metadata.version("gguf")], sort_keys=True)  # gguf decodes weights
    path = cache.entry("results", f"{hashlib.sha256(key.encode()).hexdigest()}.jsonl")
    with suppress(FileNotFoundError, ValueError):
        packages, stored = path.read_bytes().split(b"\n")
        if not changed_packages(json.loads(packages)):
            return kind.model_validate_json(stored)
    result = compute()
    with suppress(OSError):  # a read-only cache may hold the result of other packages
        files.write_text(path, f"{json.dumps(installed_packages())}\n{result.model_dump_json()}")
    return result
