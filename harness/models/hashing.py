"""Hash a model file in the background, and cache the hash until the file's size, inode or times change."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.system import cache, files
from harness.system.progress import Progress

# Within one tick of a file system's clock, a second write would leave the times as they are.
_SETTLED_NS = 2 * 10**9


class Hash(NamedTuple):
    sha256: str
    remembered: bool = False


class Hashing:
    """A hash that is being computed. It starts at once, in a thread that does not keep the process alive."""

    def __init__(self, paths: Sequence[Path], remember: bool) -> None:
        self._paths, self._remember, self._done = paths, remember, 0
        self._result: Future[list[Hash]] = Future()
        threading.Thread(target=self._work, daemon=True).start()

    def wait(self, progress: Progress) -> list[Hash]:
        with suppress(TimeoutError):
            return self._result.result(0.2)
        total = sum(path.stat().st_size for path in self._paths)
        with progress.step(f"Hashing {self._paths[0].name}") as advance:
            while True:
                with suppress(TimeoutError):
                    return self._result.result(0.2)
                advance(self._done, total)

    def _work(self) -> None:
        try:
            self._result.set_result([self._hash(path) for path in self._paths])
        except Exception as error:  # raised again in `wait`
            self._result.set_exception(error)

    def _hash(self, path: Path) -> Hash:
        signature, before, started = files.signature(path), self._done, time.time_ns()
        note = cache.root() / "hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
        with suppress(OSError, ValueError, TypeError):
            known, digest = json.loads(note.read_bytes())
            if self._remember and tuple(known) == signature and len(bytes.fromhex(digest)) == 32:
                return Hash(digest, remembered=True)
        digest = files.sha256(path, lambda count: setattr(self, "_done", before + count))
        if signature and signature == files.signature(path) and started - max(signature[-2:]) > _SETTLED_NS:
            with suppress(OSError):  # a cache that cannot be written only makes the next run slower
                note.parent.mkdir(parents=True, exist_ok=True)
                files.write_text(note, json.dumps([signature, digest]))
        return Hash(digest)
