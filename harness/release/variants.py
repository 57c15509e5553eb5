"""No one CPU can execute every variant of the CPU backend, so the gate collects them from the runs of other hosts."""

from collections.abc import Iterable, Iterator

from harness.records.history import Entry
from harness.schema.record import VARIANT, Record

_BY_WRONG_CODE = ("output", "crash", "runtime-environment")


def variants_with(record: Record, status: str) -> set[str]:
    named = (each.name for each in record.checks if each.status == status)
    return {name.removeprefix(VARIANT) for name in named if name.startswith(VARIANT)}


def of_the_same_files(record: Record, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Whatever their other settings, the CPU's cases of such runs were the same."""
    for entry in entries:
        other = entry.record
        if other.build and record.build and other.build.files == record.build.files and _tells_about(record, entry):
            yield entry


def _tells_about(record: Record, entry: Entry) -> bool:
    """A pass does if it was as strict, and a failure if it was the CPU's arithmetic that failed."""
    other = entry.record
    if entry.is_pass and other.recipe and record.recipe:
        return other.recipe.witnesses.tolerance <= record.recipe.witnesses.tolerance
    failed = {each.name for each in other.checks if each.status in ("fail", "contradicted")}
    return any(name.startswith(VARIANT) for name in failed) or ("arithmetic" in failed and not other.offload.devices)


def on_other_cpus(record: Record, entries: Iterable[Entry]) -> list[Entry]:
    """Return the newest run that tells about the variants, on each kind of CPU that can do more than the record's."""
    latest: dict[object, Entry] = {}
    for entry in sorted(entries, key=lambda each: (each.time, not each.is_pass), reverse=True):
        host, failure = entry.record.host, entry.record.failure
        # macOS lists no features.
        can_do_more = set(host.cpu_features or [host.cpu]) - set(record.host.cpu_features or [record.host.cpu])
        has_passed = entry.is_pass and variants_with(entry.record, "confirmed")
        if can_do_more and (has_passed or (failure and failure.class_ in _BY_WRONG_CODE)):
            latest.setdefault(host.cpu_features or host.cpu, entry)
    return list(latest.values())
