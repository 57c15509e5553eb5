"""Speeds held against a recipe's reference speeds, where the two can be compared."""

from collections.abc import Iterator, Mapping, Sequence

from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.checks.placement.expectations import holds_words
from harness.redaction import HIDDEN
from harness.schema.settings import DEFAULT_BATCH, DEFAULT_MICRO_BATCH, SETTINGS, Reference, RunSettings
from harness.schema.speed import Row

NAME = "bench.reference"
NEEDED = ("model_sha256", "backend", "placement", "tokens", "threads", "cache_type_k", "cache_type_v", "callers")
"""Without these, nobody can say what a figure is a figure of."""
_DEFAULTS = {"gpu_layers": "all", "batch": DEFAULT_BATCH, "micro_batch": DEFAULT_MICRO_BATCH}
# These differ between hosts of one kind. What they choose is checked by itself: the libraries, and the devices.
_OF_ONE_HOST = ("LD_LIBRARY_PATH", "_VISIBLE_DEVICES")


def reference_for(row: Row) -> Reference:
    assert row.tokens_per_second
    names = [name for name in row.conditions if _is_needed(name, row.conditions) or name in row.varied]
    return Reference(
        host=row.conditions["hardware"],
        tokens_per_second=round(row.tokens_per_second, 1),
        test=row.test,
        depth=row.depth,
        conditions={name: row.conditions[name] for name in names},
    )


def _is_needed(name: str, conditions: Mapping[str, str]) -> bool:
    """Whether a reference must give this condition. One that it leaves out is taken to have had its default."""
    value = conditions[name]
    if name.startswith("env."):
        return value != HIDDEN and not name.endswith(_OF_ONE_HOST)
    special = {
        "context": conditions["test"] == "server" and value != str(RunSettings().context),
        "device_count": value not in ("0", "1"),
        "build_backend": value != conditions.get("backend"),
        **dict.fromkeys(("layers_placed", "cpu"), conditions.get("placement") == "partial"),
    }
    is_set = name in (*SETTINGS, "args") and value not in ("default", str(_DEFAULTS.get(name)))
    return name in NEEDED or special.get(name, is_set)


def judge_references(references: Sequence[Reference], rows: Sequence[Row]) -> Iterator[Outcome]:
    measured = [row for row in rows if row.tokens_per_second]
    is_any_compared = any(not any(_obstacles(reference, row)) for reference in references for row in measured)
    for reference in references if measured else ():
        name = f"the reference of {reference.tokens_per_second:g} tokens/s for {reference.test} on {reference.host}"
        obstacles = [list(_obstacles(reference, row)) for row in measured]
        if all(obstacles):
            nearest = min(obstacles, key=len)
            why = f"{name} is not comparable: {'; '.join(nearest)}"
            is_needed = not is_any_compared and any(_is_of_the_hardware(reference, row) for row in measured)
            yield undecided(NAME, f"{why}. references.yaml has today's") if is_needed else unavailable(NAME, why)
        yield from (_judge(reference, name, row) for row, found in zip(measured, obstacles, strict=True) if not found)


def _is_of_the_hardware(reference: Reference, row: Row) -> bool:
    hardware = row.conditions["hardware"]
    names = [device.description or device.name for device in row.offload.devices] or [hardware]
    return reference.host == hardware or all(holds_words(name, reference.host) for name in names)


def _obstacles(reference: Reference, row: Row) -> Iterator[str]:
    ours = row.conditions
    if not _is_of_the_hardware(reference, row):
        yield f"this is {ours['hardware']}"
    for name, theirs in {"test": reference.test, "depth": str(reference.depth), **reference.conditions}.items():
        if name not in ours:
            yield f"{name} is unknown here"
        elif ours[name].lower() != theirs.lower():
            yield f"{name} is {ours[name]:.16} here, not {theirs:.16}"
    if unknown := [name for name in ours if _is_needed(name, ours) and name not in reference.conditions]:
        yield f"it does not give its {', '.join(unknown)}"
    if ours.get("placement") == "partial" and "layers_placed" not in ours:
        yield "the layers on the device are unknown here"


def _judge(reference: Reference, name: str, row: Row) -> Outcome:
    assert row.tokens_per_second
    share = row.tokens_per_second / reference.tokens_per_second
    summary = f"{row.title}: {row.tokens_per_second:.1f} tokens/s is {share:.0%} of {name}"
    if share >= 1 - reference.tolerance:
        return passed(NAME, summary)
    hint = f"Other processes kept {row.usage.other_load} cores busy. If that is not why, use `compare` or `bisect`."
    return failed(NAME, "performance", summary, hint)
