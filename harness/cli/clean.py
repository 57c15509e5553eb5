"""The `clean` command."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from harness.cli import options
from harness.cli.output import print_json, reporting_errors
from harness.errors import Exit
from harness.reports.text import inert, size


def clean(
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Remove the entries whose names start like this.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Remove every build and source. Derived models go by name.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List the cached builds, sources and derived models, or remove some. Your models and records always stay.

    Example: llama-harness clean vulkan-f5e6915
    """
    from harness.builds import cleanup
    from harness.models.derived import describe, own_files
    from harness.system import cache

    with reporting_errors(as_json):
        entries = cleanup.entries(describe)
        if names or everything:
            cleanup.finish_removals()
            chosen = cleanup.select(entries, names) if names else [each for each in entries if each.kind != "derived"]
            entries = [cleanup.remove(entry, own_files) for entry in chosen]
    out = sys.stderr if as_json else sys.stdout
    for entry in entries:
        notes = "".join(f"  {inert(note)}" for note in (entry.model, entry.state != "kept" and entry.state) if note)
        print(f"{entry.kind:7}  {entry.name:40}  {size(entry.bytes):>10}  {entry.modified:%Y-%m-%d}{notes}", file=out)
        for path in entry.set_aside:
            print(inert(f"  kept {path}"), file=out)
    if not (names or everything):
        advice = "Remove entries with `clean NAME`, or all builds and sources with `clean --all`."
        advice = advice if entries else "It holds no builds, sources or derived models."
        print(inert(f"The cache is {cache.root()}. {advice}"), file=out)
    if as_json:
        print_json({"cache": str(cache.root()), "entries": [entry.model_dump(mode="json") for entry in entries]})
    if any(entry.state == "in use" for entry in entries):
        raise typer.Exit(Exit.FAIL)
