"""What `tune` tries, and what its trials show."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from harness.redaction import HIDDEN
from harness.schema.settings import DEFAULT_BATCH, DEFAULT_MICRO_BATCH, RunSettings
from harness.schema.speed import Ratio, Row, SpeedTest

_IDLE_PERCENT = 50


def axes_for(work: SpeedTest, physical: int, usable: int, on_device: bool, run: RunSettings) -> dict[str, list[str]]:
    """The threads come first."""
    cores = min(physical, usable)
    threads = {1, cores} if on_device else {cores // 4, cores // 2, cores * 3 // 4, cores - 1, cores, usable} - {0}
    name = "batch_threads" if work.test == "prefill" and run.batch_threads else "threads"
    axes: dict[str, Sequence[object]] = {name: sorted(threads), "flash_attention": ["off", "on"]}
    if work.callers:
        axes["slots"] = sorted({work.callers, *(2**n for n in range(work.callers.bit_length()))})
    if work.test != "decode":  # which takes one token at a time
        axes["micro_batch"] = _micro_batches(work.depth * work.callers if work.callers else work.tokens, run)
    return {name: [str(value) for value in values] for name, values in axes.items()}


def _micro_batches(tokens: int, run: RunSettings) -> list[int]:
    """All sizes from the tokens or the batch upwards do the same work, so one stands for them."""
    batch, start = run.batch or DEFAULT_BATCH, run.micro_batch or DEFAULT_MICRO_BATCH
    most = min(tokens, batch)
    largest = start if start >= most else min(batch, 2 ** (most - 1).bit_length())
    return sorted({start, largest, *(2**n for n in range(4, 16) if 2**n < most)})


def start_of(first: Row, axes: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The settings of the first trial, or the most threads that can run where it had more.

    Flash attention that is left to llama.cpp is either on or off, and needs no trials of its own.
    """
    start = {name: first.conditions[name] for name in axes if first.conditions.get(name) in axes[name]}
    threads = next(iter(axes))
    return {threads: axes[threads][-1], "flash_attention": "on", **start}


def without_hidden(data: Any) -> Any:
    """A recipe's data without what was hidden in it, nor the flags that led to that, nor a list that it emptied."""
    if isinstance(data, dict):
        kept = {key: without_hidden(value) for key, value in data.items() if not _is_hidden(value)}
        return {key: value for key, value in kept.items() if value != []}
    if isinstance(data, list):
        values = [index for index, item in enumerate(data) if _is_hidden(item) and not item.startswith("-")]
        flags = {index - 1 for index in values if str(data[index - 1]).startswith("-")}
        return [item for index, item in enumerate(data) if index not in flags and not _is_hidden(item)]
    return data


def _is_hidden(value: object) -> bool:
    return isinstance(value, str) and HIDDEN in value


def speeds_of_both(rows: Sequence[Row], settings: Mapping[str, str]) -> tuple[float | None, float | None]:
    """Return the speeds of the winner and of the defaults: from the rounds in turns, or else from the search."""

    def median(*choices: Callable[[Row], bool]) -> float | None:
        found = ([row.tokens_per_second for row in rows if row.tokens_per_second and fits(row)] for fits in choices)
        return next((statistics.median(speeds) for speeds in found if speeds), None)

    def is_winner(row: Row) -> bool:
        return {name: value for name, value in row.varied.items() if name != "side"} == settings

    defaults = median(lambda row: row.varied.get("side") == "defaults", lambda row: row.varied.get("side") == "first")
    return median(lambda row: is_winner(row) and row.varied.get("side") in ("tuned", "defaults"), is_winner), defaults


def about_gain(gain: Ratio | None) -> Iterator[str]:
    if gain and gain.interval and gain.change == "faster":
        yield f"Faster than the defaults at {gain.describe()}."
    elif gain and gain.interval:
        kept = " The defaults are kept." if gain.ratio < 1 else ""
        yield f"The gain is within noise, or under 2%, at {gain.describe()}.{kept}"


def about_trials(rows: Sequence[Row], best: Row, usable: int) -> Iterator[str]:
    threads, default = _threads(best), _threads(rows[0])
    if default > usable:
        yield f"Too many threads: {default} were started, and this process may use only {usable} cores."
    more = [row for row in rows if row.tokens_per_second and _threads(row) > threads]
    fastest = max(more, key=lambda row: row.tokens_per_second or 0, default=None)
    if fastest and (share := (fastest.tokens_per_second or 0) / (best.tokens_per_second or 1)) < 0.95:
        yield f"Too many threads slow it down: {_threads(fastest)} give {share:.0%} of the speed of {threads}."
    for row in rows:
        if row.verdict != "pass":
            yield f"No speed with {row.title}: {row.detail}."


def _threads(row: Row) -> int:
    return int(row.conditions["threads"]) if row.conditions["threads"].isdigit() else 0


def about_devices(best: Row, gpus: Sequence[str]) -> Iterator[str]:
    offload, busy = best.offload, best.usage.gpu_utilisation
    if offload.placement == "partial":
        yield f"Only {offload.layers.placed} layers are on a device. A smaller context leaves room for more."
    if gpus and offload.placement == "none":
        yield f"A GPU is left idle: {gpus[0]} holds no weights. `llama-harness doctor` says which backend can use it."
    elif busy is not None and busy < _IDLE_PERCENT:
        why = "it waits for the layers on the CPU" if offload.placement == "partial" else "the model is small for it"
        yield f"The GPU is mostly idle, {busy}% busy at most: {why}."


def about_context(context: int, trained: int | None, needed: int, kv_bytes: float, model_bytes: int) -> Iterator[str]:
    cache = f"Its KV cache takes {kv_bytes / 2**20:,.0f} MiB."
    if trained and context > trained:
        yield f"The context of {context} is larger than the {trained} that the model was trained for. {cache}"
    elif context >= 4 * needed and kv_bytes > model_bytes / 2:
        yield f"The context of {context} is larger than this workload needs, which is {needed}. {cache}"
