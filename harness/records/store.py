"""Write, read and find records: one folder for each run, with a sealed `record.json`."""

import gc
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness.errors import UsageError
from harness.redaction import Secrets
from harness.schema.matrix import Damaged
from harness.schema.record import FORMAT, Record
from harness.schema.results import Reason
from harness.system import files

RECORD = "record.json"
RUN_FOLDER = re.compile(r"(?P<started>\d{8}T\d{6}Z)-(?P<name>.*)-[0-9a-f]{6}")
_ONLY_IN_A_RUN = (RECORD, "help.log")
MAX_BYTES = 16 << 20
MAX_VALUES, MAX_OBJECTS = 500_000, 50_000
_MOST_MISTAKES = 10_000
_SORTED = json.JSONEncoder(sort_keys=True, check_circular=False)
_HINT = f"Give a run's folder or its {RECORD}."
_JUDGING = (
    *("*.py", "schema/*.py", "parsers/**/*.py", "checks/**/*.py", "features/*/checks.py", "features/*/checks/*.py"),
    *("verdicts/judge.py", "verdicts/findings.py", "verdicts/controls.py"),
)


@dataclass(frozen=True)
class Stored:
    """A record as it was read from disk."""

    record: Record
    path: Path
    sha256: str
    """The hash of the bytes that `record` was read from."""
    is_sealed: bool


def folder_name(name: str, started: datetime) -> str:
    return f"{started:%Y%m%dT%H%M%SZ}-{re.sub(r'[^A-Za-z0-9._-]+', '-', name)[:40]}"


def new_folder(logs: Path, name: str, started: datetime) -> Path:
    folder = logs.absolute() / f"{folder_name(name, started)}-{uuid.uuid4().hex[:6]}"
    folder.mkdir(parents=True)
    return folder


def write(record: Record, folder: Path, secrets: Secrets) -> Any:
    """Write the record alone, sealed and without secrets. Return the JSON data that was written."""
    data = secrets.hide_in(record.model_dump(mode="json"))
    data["seal"] = seal_of(data)
    files.write_text(folder / RECORD, json.dumps(data, indent=2) + "\n")
    return data


def seal_of(data: dict[str, Any]) -> str:
    rest = {key: value for key, value in data.items() if key != "seal"}
    return hashlib.sha256(_SORTED.encode(rest).encode()).hexdigest()


@cache
def judge_hash() -> str:
    """Return a hash of the code that decides verdicts."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in judging_sources())).hexdigest()[:16]


def judging_sources() -> list[Path]:
    """Return the source files of the pure layers."""
    package = Path(__file__).parent.parent
    return [path for pattern in _JUDGING for path in sorted(package.glob(pattern))]


def load_record(path: str | os.PathLike[str]) -> Record:
    """Read a `record.json`, or the run's folder that holds one. Raises `UsageError` if it is not a record."""
    return read(Path(path)).record


def read(path: Path) -> Stored:
    file = path / RECORD if path.is_dir() else path
    raw, data = _read_json(file)
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        summary = f"{file}: format {version} is newer than this harness reads"
        raise UsageError(summary, "Upgrade llama-harness.", reason=Reason.NEWER_FORMAT)
    try:
        record = Record.model_validate(data)
    except ValidationError as error:
        raise _refusal(file, error) from None
    return Stored(record, file, hashlib.sha256(raw).hexdigest(), record.seal == seal_of(data))


def _read_json(file: Path) -> tuple[bytes, Any]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UsageError(f"{file}: over {MAX_BYTES >> 20} MiB, too large for a record", _HINT)
        raw = file.read_bytes() if file.is_file() else b""
        if raw.count(b",") > MAX_VALUES or raw.count(b"{") > MAX_OBJECTS:
            raise UsageError(f"{file}: over {MAX_VALUES:,} values or {MAX_OBJECTS:,} objects", _HINT)
        return raw, json.loads(raw)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}", _HINT) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}: not JSON: {error}", _HINT) from None


def _refusal(file: Path, error: ValidationError) -> UsageError:
    if error.error_count() > _MOST_MISTAKES:  # too many to list in good time
        return UsageError(f"{file}: not a record: {error.error_count():,} values are wrong", _HINT)
    first = error.errors()[0]
    summary = f"{file}: not a record: {'.'.join(map(str, first['loc']))}: {first['msg']}"
    if first["type"] == "extra_forbidden":
        return UsageError(summary, "A newer llama-harness may have written it: upgrade.", reason=Reason.NEWER_FORMAT)
    return UsageError(summary, _HINT)


@dataclass(frozen=True)
class Gathered:
    records: list[Stored]
    """The newest first."""
    damaged: list[Damaged]

    @cached_property
    def problems(self) -> tuple[Damaged, ...]:
        """The damaged records, then the edited ones."""
        edited = (each.path for each in self.records if not each.is_sealed)
        return (*self.damaged, *(Damaged(path=str(path), problem="edited after it was written") for path in edited))


def gather(folders: Iterable[Path]) -> Gathered:
    """Find every record but those of `self-test`. A damaged record is listed, and does not stop the search."""
    records: dict[tuple[str, str], Stored] = {}
    damaged: list[Damaged] = []

    def unreadable(error: OSError) -> None:
        damaged.append(Damaged(path=str(error.filename), problem=str(error.strerror)))

    with _without_collector():
        for folder, was_a_run in sorted(_run_folders(folders, unreadable)):
            path = Path(folder, RECORD)
            try:
                stored = read(path)
            except UsageError as error:
                problem = error.summary.removeprefix(f"{path}: ")
                damaged.append(Damaged(path=str(path), problem=problem, may_hide_a_run=was_a_run))
                continue
            if _is_of_another_run(stored):
                damaged.append(Damaged(path=str(path), problem=f"it is the record of {stored.record.id}"))
            elif not _is_of_a_self_test(stored):
                key = stored.record.id, stored.sha256  # a copy is not a second run
                if key not in records or _lacks_files(records[key]):
                    records[key] = stored
    finished = {each.record.id for each in records.values() if each.is_sealed and each.record.finished}
    damaged = [each for each in damaged if not ((run := run_named_by(each)) and run[0] in finished)]
    return Gathered(sorted(records.values(), key=lambda each: each.record.started, reverse=True), damaged)


def run_named_by(damaged: Damaged) -> re.Match[str] | None:
    """The folder of a copy may have more after the run's name, such as ` (1)`."""
    path = Path(damaged.path)
    return RUN_FOLDER.match((path.parent if path.name == RECORD else path).name)


def _lacks_files(stored: Stored) -> bool:
    return not all(os.path.isfile(stored.path.parent / name) for name in stored.record.files)  # noqa: PTH113


def _is_of_a_self_test(stored: Stored) -> bool:
    """Its controls are meant to fail. An edit cannot turn another run into one, because the id says so too."""
    return bool(stored.is_sealed and stored.record.self_test and "-self-test-" in stored.record.id)


def _is_of_another_run(stored: Stored) -> bool:
    """Whether the record has replaced that of the run which its folder is named after."""
    folder, own = (RUN_FOLDER.fullmatch(name) for name in (stored.path.parent.name, stored.record.id))
    return bool(folder and own and folder[0] != own[0])


@contextmanager
def _without_collector() -> Iterator[None]:
    """Pause the cycle collector, and keep it from scanning the new objects later. Records have no cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_on:
            gc.enable()


def _run_folders(tops: Iterable[Path], unreadable: Callable[[OSError], None]) -> Iterator[tuple[str, bool]]:
    """Yield each folder that has or had a record, and whether it has logs. An early failure leaves only its name."""
    seen = set()
    for parent, folders, names in (step for top in tops for step in os.walk(top, onerror=unreadable, followlinks=True)):
        has_run_files = any(name in _ONLY_IN_A_RUN or name.endswith(".observed.json") for name in names)
        if (identity := _identity(parent)) in seen:
            folders.clear()
        elif RUN_FOLDER.fullmatch(parent.rpartition("/")[2]) or has_run_files:
            yield parent, any(name.endswith(".log") for name in names)
        seen.add(identity)


def _identity(folder: str) -> object:
    """Return a value that is equal for all links to one folder."""
    with suppress(OSError):
        if (stat := os.stat(folder)).st_ino:  # noqa: PTH116
            return stat.st_dev, stat.st_ino
    return os.path.realpath(folder)
