"""The `audit` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from harness.cli import options
from harness.cli.options import RUN_HELP
from harness.cli.output import print_json, print_screen, reporting_errors
from harness.errors import HarnessError, UsageError

if TYPE_CHECKING:
    from securesystemslib.signer import Key

    from harness.records.store import Stored


def trusted_keys(paths: list[Path] | None) -> list[Key]:
    if not paths:
        return []
    from harness.records.attest import load_trusted

    return [load_trusted(path) for path in paths]


def audit(
    run: Annotated[list[Path], Argument(metavar="RUN...", help=RUN_HELP)],
    trust: options.Trust = None,
    artifact: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Exit 0 only if each such archive, wheel or model is a file that passed."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check records' hashes, and derive each verdict again from the stored evidence. It needs no model or build.

    Example: llama-harness audit logs/20261226T041010Z-cuda-350a09 --trust release.pub --artifact llama.tar.gz
    """
    from harness.commands.audit import audit_runs, exit_code
    from harness.release import screens as release
    from harness.release.decide import hardware_of
    from harness.schema.printed import Audits

    with reporting_errors(as_json):
        records = [read_for_audit(each) for each in run]
        found = audit_runs(records, trusted_keys(trust), artifact or ())
    for each, stored in zip(found, records, strict=True):
        print_screen(release.of_audit(each, hardware_of(stored.record)), as_json)
    if as_json:
        print_json((found[0] if len(found) == 1 else Audits(runs=tuple(found))).model_dump(mode="json"))
    raise typer.Exit(exit_code(found))


def read_for_audit(run: Path) -> Stored:
    """Read a record. A damaged one fails the audit; a wrong path or a newer format is a usage error."""
    from harness.records import store
    from harness.schema.results import Reason

    try:
        return store.read(run)
    except UsageError as error:
        is_there = (run / store.RECORD).exists() or (run.name == store.RECORD and run.exists())
        if is_there and error.reason != Reason.NEWER_FORMAT:
            raise HarnessError(error.summary, "The record is damaged. Fetch it again, or run again.") from None
        raise
