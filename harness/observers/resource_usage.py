"""What a measured process uses, and what else the host is doing meanwhile."""

import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from harness.observers.gpu_memory import read_driver
from harness.schema.speed import Usage
from harness.system import gpus
from harness.system.facts import ask
from harness.system.files import read_fact

_LONGEST_PAUSE = 0.25


class Monitor:
    """Samples in a thread: often at first, so that a short run is seen, and then too seldom to disturb."""

    def __init__(self, env: Mapping[str, str], on_gpu: bool) -> None:
        self.usage = Usage()
        self._env, self._on_gpu = env, on_gpu
        self._peaks: dict[str, int] = {}
        self._over = threading.Event()
        self._held = ExitStack()
        self._child: psutil.Process | None = None

    def __enter__(self) -> Self:
        if self._on_gpu:
            ask(lambda: self._held.enter_context(gpus.nvml()), None)  # starting it for each sample would be slow
        self._started, self._others = time.monotonic(), _others_seconds()
        return self

    def follow(self, pid: int) -> None:
        self._child = psutil.Process(pid)
        self._others -= self._child_seconds()
        thread = threading.Thread(target=self._watch, args=(self._child,), daemon=True)
        thread.start()
        self._held.callback(thread.join)

    def __exit__(self, *error: object) -> None:
        others = _others_seconds() - self._child_seconds() - self._others
        load = max(0.0, round(others / (time.monotonic() - self._started), 1))
        self._over.set()
        self._held.close()
        self.usage = Usage(other_load=load, **self._peaks)

    def _child_seconds(self) -> float:
        """Once it has ended, its time counts as ours."""
        with suppress(psutil.Error):
            return sum(self._child.cpu_times()[:2]) if self._child else 0
        return 0

    def _watch(self, child: psutil.Process) -> None:
        pause = 0.005
        while not self._over.wait(pause):
            pause = min(pause * 1.2, _LONGEST_PAUSE)
            with suppress(psutil.Error):
                for name, value in self._sample(child).items():
                    if value is not None:
                        self._peaks[name] = max(self._peaks.get(name, 0), value)

    def _sample(self, child: psutil.Process) -> dict[str, int | None]:
        mark = re.search(r"^VmHWM:\s*(\d+) kB", read_fact(Path(f"/proc/{child.pid}/status")), re.MULTILINE)
        found: dict[str, int | None] = {"peak_memory_bytes": int(mark[1]) << 10 if mark else child.memory_info().rss}
        if self._on_gpu and (reading := read_driver(child.pid, self._env)).nodes:
            found["gpu_memory_bytes"] = (reading.nvidia_bytes or 0) + sum(reading.drm_bytes.values()) or None
            found["gpu_utilisation"] = gpus.utilisation()
        return found


def _others_seconds() -> float:
    """The processor time of the whole host, less ours and that of our ended children."""
    times = psutil.cpu_times()
    busy: float = sum(getattr(times, name, 0) for name in ("user", "nice", "system", "irq", "softirq", "steal"))
    return busy - sum(os.times()[:4])
