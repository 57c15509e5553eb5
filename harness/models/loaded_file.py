"""The identity of a model that another program has loaded, and may delete or replace at any time."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from harness.errors import HarnessError
from harness.models.gguf_file import open_unhashed
from harness.models.identity import identify
from harness.schema.model import ModelIdentity, Shard
from harness.schema.observation import OpenedFile
from harness.system import files

_DELAY_SECONDS = 60


class LoadedFile:
    """Holds the files open, and hashes them once the program has ended or has run for a minute.

    A short program thus has the processors to itself, and a server that is stopped does not wait for the hash.
    """

    def __init__(self, path: str, opened: Sequence[OpenedFile], program_ended: threading.Event) -> None:
        self.name = Path(path).name
        self.identity: ModelIdentity | None = None
        self.error: str | None = None
        self._thread = threading.Thread(daemon=True)
        try:
            if not path:
                raise HarnessError("it was not read from a named file")
            if "\ufffd" in path:
                raise HarnessError("its path is not UTF-8; give the program a link to the file")
            self._open(Path(path), opened, program_ended)
        except HarnessError as error:
            self.error = error.summary
        except OSError as error:
            self.error = f"{path}: {error.strerror}"

    def wait(self, seconds: float | None) -> bool:
        """Return whether there is an identity or an error by then."""
        if self._thread.is_alive():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _open(self, path: Path, opened: Sequence[OpenedFile], program_ended: threading.Event) -> None:
        self._model = open_unhashed(path)
        self._stamps = [(each.inode, each.bytes, each.modified) for each in opened]
        if len(opened) != len(self._model.paths):
            raise HarnessError(f"the program took tensors from other files than those of {path.name}")
        with ExitStack() as held:
            self._files = [held.enter_context(each.open("rb")) for each in self._model.paths]
            if not (self._is_as_loaded() and self._model.is_unchanged()):
                raise HarnessError(f"{path} is not the file that the program loaded under that name")
            self._thread = threading.Thread(target=self._hash, args=(held.pop_all(), program_ended), daemon=True)
        self._thread.start()

    def _is_as_loaded(self) -> bool:
        return [_stamp(file) for file in self._files] == self._stamps

    def _hash(self, held: ExitStack, program_ended: threading.Event) -> None:
        with held:
            program_ended.wait(_DELAY_SECONDS)
            try:
                shards = [
                    Shard(filename=path.name, bytes=size, sha256=files.sha256(Path(f"/dev/fd/{file.fileno()}")))
                    for path, file, (_, size, _) in zip(self._model.paths, self._files, self._stamps, strict=True)
                ]
            except OSError as error:
                self.error = f"{self._model.path}: {error.strerror}"
                return
            if self._is_as_loaded():
                self.identity = identify(shards, self._model.headers).model_copy(update={"path": str(self._model.path)})
            else:
                self.error = f"{self._model.path} changed while it was in use"


def _stamp(file: BinaryIO) -> tuple[int, int, int]:
    stat = os.fstat(file.fileno())
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
