"""A run's folder: steps write evidence into it, and the judge reads it back."""

import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel

from harness.checks.evidence import Observed, T
from harness.parsers.lines import Log
from harness.records.store import RECORD
from harness.redaction import Secrets
from harness.schema.record import Record
from harness.system import files, interrupts, logfile
from harness.system.hidden_files import copy_hiding, hide_in_file


def observed(name: str) -> str:
    return f"{name}.observed.json"


class StoredEvidence:
    """The evidence of a finished run: only the files that its record lists."""

    def __init__(self, root: Path, record: Record) -> None:
        self.root, self.record = root, record
        self._results: dict[Hashable, Any] = {}
        self._calls: list[tuple[tuple[object, ...], Any]] = []

    def read(self, name: str, kind: type[Observed]) -> Observed | None:
        path = self.root / observed(name)
        if not (version := self._version(path.name)):
            return None
        return self._once((path, version, kind), lambda: kind.model_validate_json(path.read_bytes()))

    def parse(self, filename: str, parser: Callable[..., T], *args: Hashable) -> T:
        version = self._version(filename)
        log = logfile.from_file(self.root / filename) if version else Log(filename, [])
        return self._once((filename, version, parser, args), lambda: parser(log, *args))

    def reuse(self, function: Callable[..., T], *args: object) -> T:
        """A run is judged after each step. What `read` and `parse` return stays the same object, and compares fast."""
        call = (function, *args)
        for earlier, result in reversed(self._calls):
            if earlier == call:
                return cast("T", result)
        self._calls.append((call, computed := function(*args)))
        return computed

    def _version(self, filename: str) -> Hashable:
        """Return a value that changes with the file's content, or None if there is no such file."""
        return self.record.files.get(filename)

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = compute()
        return cast("T", self._results[key])


class RunFolder(StoredEvidence):
    """The evidence of a run in progress. Secrets are hidden in a file before it is read, so the judge reads what is
    stored. The recorder keeps `record` up to date."""

    def __init__(self, root: Path, record: Record, secrets: Secrets) -> None:
        super().__init__(root, record)
        self.secrets = secrets
        self._without_secrets: set[Hashable] = set()

    def path(self, filename: str) -> Path:
        return self.root / filename

    def write(self, name: str, data: BaseModel) -> None:
        """Write NAME.observed.json."""
        files.write_text(self.path(observed(name)), data.model_dump_json(indent=1))

    def copy_log(self, source: Path, filename: str) -> None:
        """Copy a log that another process may still write to."""
        with source.open("rb") as stream:
            copy_hiding(stream, self.path(filename), self.secrets)

    def hidden(self, data: Any, key: str = "") -> Any:
        """Return a copy of JSON data without secrets. `key` is the name that the data has in a record."""
        return self.secrets.hide_in(data, key)

    def hashes(self) -> dict[str, str]:
        names = sorted(path.name for path in self.root.iterdir() if path.name != RECORD)
        return {name: files.sha256(self.path(name)) for name in names if self._version(name)}

    def _version(self, filename: str) -> Hashable:
        if not (path := self.path(filename)).is_file():
            return None
        if (filename, files.signature(path)) not in self._without_secrets:
            hide_in_file(path, self.secrets)
        self._without_secrets.add(state := (filename, files.signature(path)))
        return state


@contextmanager
def hidden_if_killed(folder: Path, secrets: Secrets) -> Iterator[None]:
    """Have the guardian hide the secrets in a run's folder if the harness is killed inside this block.

    Blocks may be nested, to add secrets. The record is left alone: it is sealed, and written without secrets.
    """
    key = uuid.uuid4().hex
    interrupts.add_cleanup(key, {"folder": str(folder.absolute()), "secrets": secrets.values, "except": RECORD})
    try:
        yield
    finally:
        interrupts.remove_cleanup(key)
