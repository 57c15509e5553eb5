"""Waits for a soak's requests, and tells a server that hangs from one that is slow."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from harness.features.server.soak.traffic import MOST_TOKENS
from harness.parsers.server_answers import SLOTS, RequestError, read_slots
from harness.programs.endpoint import Endpoint
from harness.schema.server import Slot
from harness.schema.soak_evidence import Stall

T = TypeVar("T")

LEAST_PATIENCE = 30
_POLL_SECONDS, _TICK_SECONDS = 1, 0.2
_TIMES_A_PAUSE = 3


class StallError(RequestError):
    def __init__(self, stall: Stall) -> None:
        super().__init__(f"no progress for {stall.seconds:.0f} s", timed_out=True)
        self.stall = stall


class Watchdog:
    """Only daemon threads wait for the server, so neither a hang nor Ctrl-C has to wait for them."""

    def __init__(self, endpoint: Endpoint, mark: int | None, tick: Callable[[], None]) -> None:
        """`mark` is the seed of our requests, if they have one."""
        self._endpoint, self._mark, self._tick = endpoint, mark, tick
        self.over = threading.Event()
        self.expected: float = endpoint.timeout
        """How long a healthy server may show no progress, going by the answers so far."""
        self.sees_slots = False
        self._slots: tuple[Slot, ...] = ()
        self._alive = self._polled = time.monotonic()
        self._longest_pause = 0.0
        self._saw_others = False
        self._standing: dict[Slot, float] = {}

    @property
    def patience(self) -> float:
        return min(self._endpoint.timeout, max(LEAST_PATIENCE, self.expected, _TIMES_A_PAUSE * self._longest_pause))

    def start(self) -> None:
        try:
            (self._slots,) = self.wait([self._read_slots])
        except RequestError as error:
            if error.status is None:
                raise
        else:
            self.sees_slots = True
            threading.Thread(target=self._poll, daemon=True).start()

    def note_life(self) -> None:
        now = time.monotonic()
        self._longest_pause, self._alive = max(self._longest_pause, now - self._alive), now

    def excuse(self, until: float) -> None:
        """The server owes nothing while a request is held back for the sake of the rate."""
        self._alive = max(self._alive, until)

    def wait(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Do the jobs at once. Raises the first error of any of them."""
        ended: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()

        def work(job: Callable[[], T]) -> None:
            try:
                ended.put(job())
            except Exception as error:
                ended.put(error)

        self.excuse(time.monotonic())
        for job in jobs:
            threading.Thread(target=work, args=(job,), daemon=True).start()
        results: list[T] = []
        while len(results) < len(jobs):
            self._tick()
            try:
                result = ended.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                self._check_life()
                continue
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def await_free_slots(self) -> None:
        """With no request of ours left, each slot that served one must become free."""
        if not self.sees_slots:
            return
        started, held = time.monotonic(), {(each.id, each.id_task) for each in self._look() if self._may_be_ours(each)}
        self._check_standing()
        pause, written = 0.05, {each.id: each.generated for each in self._slots}
        while held := held & {(each.id, each.id_task) for each in self._slots if each.is_processing}:
            self._saw_others |= self._mark is None
            # A slot is freed between two batches, and one of someone else's may take long.
            if (waited := time.monotonic() - started) > self.patience:
                raise StallError(Stall(seconds=round(waited, 1), slot=min(held)[0]))
            time.sleep(pause := min(pause * 2, _POLL_SECONDS))
            self._look()
            for slot in self._slots:
                # It must be seen to grow: at first, an older server shows the count of the request before.
                if (slot.id, slot.id_task) in held and slot.generated > max(2 * MOST_TOKENS, written[slot.id]):
                    raise StallError(Stall(seconds=round(waited, 1), slot=slot.id, tokens=slot.generated))

    def take_others(self) -> bool:
        """Whether other people's requests were seen since the last call."""
        seen, self._saw_others = self._saw_others, False
        return seen

    def _check_life(self) -> None:
        now = time.monotonic()
        if (silent := now - self._alive) > self.patience:
            answers = now - self._polled < silent / 2 if self.sees_slots else None
            raise StallError(Stall(seconds=round(silent, 1), slots_answer=answers))

    def _check_standing(self) -> None:
        """Whoever it is for, a slot that generates gets a token in each batch, and ours have had many."""
        now, generating = (
            time.monotonic(),
            (s for s in self._slots if s.is_processing and s.generated and s.n_prompt_tokens_processed is not None),
        )
        self._standing = {slot: self._standing.get(slot, now) for slot in generating}
        for slot, since in self._standing.items():
            if now - since > self.patience:
                raise StallError(Stall(seconds=round(now - since, 1), slot=slot.id))

    def _may_be_ours(self, slot: Slot) -> bool:
        return self._mark in (None, slot.seed)

    def _read_slots(self) -> tuple[Slot, ...]:
        return tuple(read_slots(self._endpoint.text(SLOTS, logged=False)))

    def _look(self) -> tuple[Slot, ...]:
        (slots,) = self.wait([self._read_slots])
        self._note(slots)
        return slots

    def _poll(self) -> None:
        while not self.over.wait(_POLL_SECONDS):
            with suppress(RequestError, RuntimeError):  # the callers meet the same fault; the client may be closed
                before = self._progress(self._slots)
                self._note(slots := self._read_slots())
                if self._progress(slots) != before or self._has_unseen_work(slots):
                    self.note_life()

    def _note(self, slots: tuple[Slot, ...]) -> None:
        tasks = {each.id_task for each in self._slots if not each.is_processing}
        others = (each for each in slots if not self._may_be_ours(each))
        self._saw_others |= any(each.is_processing or each.id_task not in (None, *tasks) for each in others)
        self._slots, self._polled = slots, time.monotonic()

    def _progress(self, slots: Sequence[Slot]) -> list[object]:
        """Tokens beyond what we asked for are no progress: that slot should have been freed."""
        return [
            (
                slot.id_task,
                slot.n_prompt_tokens_processed,
                min(slot.generated, MOST_TOKENS) if self._may_be_ours(slot) else slot.generated,
            )
            for slot in slots
        ]

    def _has_unseen_work(self, slots: Sequence[Slot]) -> bool:
        """An older server does not show how far it has read someone else's prompt, which may be very long."""
        return any(
            slot.is_processing and slot.n_prompt_tokens_processed is None and not self._may_be_ours(slot)
            for slot in slots
        )
