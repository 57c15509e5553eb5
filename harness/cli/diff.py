"""The `diff` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from harness.cli import options
from harness.cli.options import RUN_HELP
from harness.cli.output import print_json, print_screen, reporting_errors


def diff(
    a: Annotated[Path, Argument(metavar="A", help=RUN_HELP)],
    b: Annotated[Path, Argument(metavar="B", help="Another.")],
    as_json: options.Json = False,
) -> None:
    """Say what changed between two runs, the important things first.

    Example: llama-harness diff logs/last-week logs/today
    """
    from harness.records import diff as comparing
    from harness.records.store import load_record
    from harness.release import screens as release

    with reporting_errors(as_json):
        first, second = load_record(a), load_record(b)
    found = comparing.diff(first, second)
    if as_json:
        print_json({"a": first.id, "b": second.id, "differences": [each.model_dump() for each in found]})
    else:
        print_screen(release.of_diff(first.id, second.id, found), as_json)
