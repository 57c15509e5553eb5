"""Standard streams that never raise, whether they are closed, on a full disk or without a reader."""

import errno
import io
import select
import sys
from typing import Any, TextIO

from harness.system.interrupts import open_standard_descriptors

# Nobody reads the stream: the reader has left, or the descriptor is not open for writing.
_UNREAD = (errno.EPIPE, errno.ECONNRESET, errno.EBADF)


class Output(io.FileIO):
    """A descriptor that drops its output after the first error."""

    error: OSError | None = None
    """Why output that someone wanted was lost."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_terminal = self.isatty()

    def write(self, data: Any) -> int:
        try:
            while not self.error:
                if (written := super().write(data)) is not None:
                    return written
                select.select([], [self], [])  # the parent made the descriptor non-blocking
        except OSError as error:
            if error.errno not in _UNREAD and not self._is_terminal:
                self.error = error
        return len(data)


def guard_streams() -> Output:
    """Replace the standard streams by ones that never raise. Return the output behind stdout."""
    open_standard_descriptors()
    stdout = Output(1)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout, sys.stderr = _as_text(stdout, sys.stdout), _as_text(Output(2), sys.stderr)
    return stdout


def _as_text(output: Output, old: TextIO | None) -> TextIO:
    encoding = old.encoding if old else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(output), encoding, "backslashreplace", line_buffering=True)
