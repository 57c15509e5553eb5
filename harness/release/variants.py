"""No one CPU can execute every variant of the CPU backend, so the gate collects them from the runs of other hosts."""

from collections.abc import Callable, Iterable, Sequence

from harness.records.history import Entry
from harness.schema.record import VARIANT, Record


def variants_with(record: Record, status: str) -> set[str]:
    named = (each.name for each in record.checks if each.status == status)
    return {name.removeprefix(VARIANT) for name in named if name.startswith(VARIANT)}


def on_other_cpus(record: Record, entries: Iterable[Entry]) -> list[Entry]:
    """Return the newest run on each kind of CPU that has an extension which the record's own CPU lacks."""
    latest: dict[tuple[str, ...], Entry] = {}
    for entry in sorted(entries, key=lambda each: (each.time, not each.is_pass), reverse=True):
        has_more = set(features := entry.record.host.cpu_features) - set(record.host.cpu_features)
        if has_more and (not entry.is_pass or variants_with(entry.record, "confirmed")):
            latest.setdefault(features, entry)
    return list(latest.values())


def collected(record: Record, others: Sequence[Entry], is_sound: Callable[[Entry], bool]) -> set[str]:
    passes = (each.record for each in others if each.is_pass and is_sound(each))
    return {name for each in (record, *passes) for name in variants_with(each, "confirmed")}
