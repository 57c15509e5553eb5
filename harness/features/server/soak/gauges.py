"""What the system says about a soaked server's process."""

import time
from collections.abc import Sequence
from typing import Any

import psutil

from harness.features.server.session import Session
from harness.llama_flags import Flag
from harness.observers.resource_usage import held_memory, others_seconds, read_driver
from harness.parsers.server_answers import RequestError
from harness.system import host

_CACHE_LIMIT = Flag("--cache-ram -cram", "tunes")
_DEFAULT_CACHE_MIB = 8192


class Gauges:
    def __init__(self, session: Session) -> None:
        self._process = host.ask(lambda: psutil.Process(session.pid), None) if session.pid else None
        self._env: dict[str, str] = host.ask(self._process.environ, {}) if self._process else {}
        self._limits = session.values_of(_CACHE_LIMIT)
        self.device_gaps: tuple[str, ...] = ()
        self._load = time.monotonic(), host.ask(self._others_seconds, 0.0)

    def warn_of_cache(self) -> str | None:
        return cache_warning(self._limits, host.memory_left(self._process.pid)) if self._process else None

    def read(self) -> dict[str, Any]:
        """Return the fields of a `Sample` that can be seen from here."""
        if not (process := self._process):
            return {}
        try:
            (then, before), self._load = self._load, (time.monotonic(), self._others_seconds())
            held = held_memory(process.pid)
        except psutil.NoSuchProcess:
            raise RequestError("its process has ended") from None
        except psutil.Error:
            return {}
        driver = read_driver(process.pid, self._env)
        is_silent = bool(driver.nodes and not driver.device_bytes)
        self.device_gaps = driver.gaps or ("the driver gives no figure",) * is_silent
        load = max(0.0, round((self._load[1] - before) / (self._load[0] - then), 2))
        return {"host_bytes": held, "device_bytes": driver.device_bytes, "other_load": load}

    def _others_seconds(self) -> float:
        return others_seconds() - (sum(self._process.cpu_times()[:2]) if self._process else 0)


def cache_warning(limits: Sequence[str], room: int) -> str | None:
    """Say so if the prompt cache may outgrow the `room` bytes that the server can still get."""
    limit = host.ask(lambda: int(limits[-1]), _DEFAULT_CACHE_MIB)
    if 0 <= limit << 20 <= room:
        return None
    size = "without limit" if limit < 0 else f"to {limit:,} MiB"
    return (
        f"The server's prompt cache may grow {size}, and the host can give it only {room >> 20:,} MiB more. "
        "Real traffic can fill it, which a soak's few prompts do not: lower --cache-ram."
    )
