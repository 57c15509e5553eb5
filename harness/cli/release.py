"""The commands for nightly runs and for releases."""

import json
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options, progress
from harness.cli.options import RUN_HELP
from harness.cli.output import finish, print_json, print_result
from harness.errors import VERDICT_EXITS, HarnessError, UsageError
from harness.reports.text import inert

Emit = StrEnum("Emit", ["github", "gitlab", "github-workflow", "gitlab-workflow"])
Format = StrEnum("Format", ["terminal", "markdown", "junit", "html", "github"])
Status = StrEnum("Status", ["pass", "fail", "inconclusive", "built"])

MatrixName = Annotated[str | None, Argument(metavar="[FILE]", help="A matrix. By default, the one named `default`.")]
MatrixPin = Annotated[str | None, Option("--pin", metavar="NAME|COMMIT", help="This pin in place of all the matrix's.")]
At = Annotated[str, Option(metavar="BRANCH=COMMIT,...", help="Where the matrix's branches were.", show_default=False)]
MaxAge = Annotated[float | None, Option(metavar="DAYS", min=0, max=36500, help="In place of max_age_days.")]
RecordFolders = Annotated[
    list[Path] | None,
    Option("--logs", metavar="DIR", help="Where records lie, at any depth. Repeatable; ./logs by default."),
]
Trust = Annotated[
    list[Path] | None, Option(metavar="KEY", help="Demand a signature by this public key, or by another given.")
]


def matrix(
    file: MatrixName = None,
    listing: Annotated[bool, Option("--list", help="Print the cells, and run none.")] = False,
    only: Annotated[
        list[str] | None, Option(metavar="CELL", help="An id, pattern, recipe or name. Repeatable.")
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Only cells that were tried and have not passed.")] = False,
    build_only: Annotated[bool, Option("--build-only", help="Build, and run nothing.")] = False,
    slurm: Annotated[bool, Option("--slurm", help="Run each cell as a Slurm job, and wait.")] = False,
    ssh: Annotated[bool, Option("--ssh", help="Run each cell on one of the matrix's hosts.")] = False,
    key: Annotated[Path | None, Option("--key", metavar="FILE", help="Sign each cell's record with this key.")] = None,
    emit: Annotated[
        Emit | None, Option(case_sensitive=False, help="Print the jobs for this CI, or its whole workflow.")
    ] = None,
    package: Annotated[
        str | None, Option(metavar="URL|PATH", help="What the workflow installs. By default, this harness's origin.")
    ] = None,
    output: Annotated[Path | None, options.output("--output", "Write the workflow to this new file.")] = None,
    pin: MatrixPin = None,
    at: At = "",
    source: options.Source = None,
    logs: options.Logs = Path("logs"),
    as_json: options.Json = False,
) -> None:
    """Run the cells of a matrix here, over ssh or on Slurm, or emit them for CI. An interrupted run resumes.

    Example: llama-harness matrix nightly.yaml --only 'cuda@*'
    """
    from harness.release import matrix as command
    from harness.release import screens
    from harness.release.gate import MatrixChoice

    if listing + slurm + ssh + bool(emit) > 1:
        raise UsageError("--list, --slurm, --ssh and --emit exclude one another", "Give one of them.")
    choice, shown = MatrixChoice(file, pin, source, at), progress.for_stderr()
    asked = command.MatrixOptions(logs, only or (), failed, build_only, slurm, ssh, key)
    if emit and emit.endswith("-workflow"):
        if choice != MatrixChoice(file) or asked != command.MatrixOptions(Path("logs")) or as_json:
            hint = "Put the rest in the matrix. A release's pin is given when the workflow is started."
            raise UsageError(f"--emit {emit} takes only a matrix, --package and --output", hint)
        _emit_workflow(emit.removesuffix("-workflow"), file, package, output)
    elif package or output:
        raise UsageError("--package and --output are for a workflow", "Give --emit github-workflow or gitlab-workflow.")
    elif emit:
        _print_jobs(command.emit_jobs(choice, asked, emit, shown), as_json or emit == Emit.github)
    elif listing:
        _, cells, _ = command.list_cells(choice, asked, shown)
        print_result({"cells": [screens.cell_as_data(cell) for cell in cells]}, [screens.of_cells(cells)], as_json)
    else:
        results = command.run_matrix(choice, asked, shown)
        code = command.exit_code(results)
        finish({"cells": results}, [screens.of_results(results, code)], as_json, code)


def _emit_workflow(system: str, file: str | None, package: str | None, output: Path | None) -> None:
    from harness.release.workflows import workflow_for, write_new

    text = workflow_for(system, file, package)
    if output:
        write_new(output, text)
    print(inert(f"Wrote {output}") if output else text.rstrip())


def _print_jobs(jobs: dict[str, object], as_json: bool) -> None:
    import yaml

    class Dumper(yaml.SafeDumper):
        def represent_text(self, text: str) -> yaml.ScalarNode:
            return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)

    Dumper.add_representer(str, Dumper.represent_text)
    print(json.dumps(jobs) if as_json else yaml.dump(jobs, Dumper=Dumper, sort_keys=False, width=1000))


def report(
    file: Annotated[
        str | None, Argument(metavar="[MATRIX]", help="Lead with the gate's result for this matrix.")
    ] = None,
    format_: Annotated[
        Format | None, Option("--format", case_sensitive=False, help="By default, what --output's name suggests.")
    ] = None,
    output: Annotated[Path | None, options.output("--output", "Write here, not to stdout.")] = None,
    backend: Annotated[str, Option(metavar="NAME", help="Only this backend.", show_default=False)] = "*",
    commit: Annotated[str, Option(metavar="HASH", help="Only commits that start so.", show_default=False)] = "",
    verdict: Annotated[Status | None, Option(case_sensitive=False, help="Only runs that ended so.")] = None,
    since: Annotated[datetime | None, Option(metavar="DATE", formats=["%Y-%m-%d"], help="Only from this day.")] = None,
    pin: MatrixPin = None,
    at: At = "",
    source: options.Source = None,
    max_age: MaxAge = None,
    trust: Trust = None,
    logs: RecordFolders = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a release can ship, why each failure failed, and when a cell or its speed changed.

    With a matrix, or with one of the gate's flags, the report starts with the gate's result.

    Example: llama-harness report release.yaml --pin v0.7.0 --output report.html
    """
    from harness.release import report as command
    from harness.release.gate import GateOptions, MatrixChoice, decider_for
    from harness.release.pages import formats

    choice, asked = MatrixChoice(file, pin, source, at), GateOptions((), max_age, trust or ())
    has_gate = choice != MatrixChoice() or asked != GateOptions(())
    decide = decider_for(choice, asked, progress.for_stderr()) if has_gate else None
    overview = command.read_overview(logs, command.RunFilter(backend, commit, verdict, since), decide)
    if output:
        command.write_report(overview, format_, output)
    if as_json:
        print_json(formats.as_data(overview))
    elif not output:
        print(command.render(overview, format_ or Format.terminal), end="")


def gate(
    file: MatrixName = None,
    pin: MatrixPin = None,
    at: At = "",
    source: options.Source = None,
    max_age: MaxAge = None,
    trust: Trust = None,
    summary: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Append the grid here, as Markdown.")
    ] = None,
    logs: RecordFolders = None,
    as_json: options.Json = False,
) -> None:
    """Exit 0 only if every required cell has a passing record for its commit, recipe and model.

    Example: llama-harness gate release.yaml --pin v0.7.0 --logs gathered --trust release.pub
    """
    from harness.release.gate import GateOptions, MatrixChoice, gate
    from harness.release.screens import of_gate

    asked = GateOptions(logs or [Path("logs")], max_age, trust or (), summary)
    found = gate(MatrixChoice(file, pin, source, at), asked, progress.for_stderr())
    finish(found, [of_gate(found)], as_json, VERDICT_EXITS[found.verdict])


def audit(
    run: Annotated[list[Path], Argument(metavar="RUN...", help=RUN_HELP)],
    trust: Trust = None,
    artifact: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Exit 0 only if each such archive, wheel or model is a file that passed."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check records' hashes, and derive each verdict again from the stored evidence. It needs no model or build.

    Example: llama-harness audit logs/20261226T041010Z-cuda-350a09 --trust release.pub --artifact llama.tar.gz
    """
    from harness.commands.audit import audit_runs, exit_code, read_for_audit
    from harness.release.decide import hardware_of
    from harness.release.screens import of_audit
    from harness.schema.printed import Audits

    records = [read_for_audit(each) for each in run]
    found = audit_runs(records, trust or (), artifact or ())
    screens = [of_audit(each, hardware_of(stored.record)) for each, stored in zip(found, records, strict=True)]
    finish(found[0] if len(found) == 1 else Audits(runs=tuple(found)), screens, as_json, exit_code(found))


def attest(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help=RUN_HELP)],
    key: Annotated[Path, Option("--key", metavar="FILE", help="A private key: Ed25519, ECDSA or RSA.")],
    as_json: options.Json = False,
) -> None:
    """Write signed in-toto statements beside records: SLSA provenance for the build, a test result for the run.

    Example: llama-harness attest logs/2026* --key release.pem
    """
    from harness.commands.audit import read_for_audit
    from harness.records.attest import BUNDLE, attest, load_signer
    from harness.verdicts.audit import audit

    signer, records = load_signer(key), [read_for_audit(run) for run in runs]
    for each in map(audit, records):
        if each.result != "sound":
            raise HarnessError(f"{each.id} is {each.result}: {each.problems[0]}", "Leave it out. Nothing was signed.")
    written = {str(each.path.with_name(BUNDLE)): attest(each, signer) for each in records}
    if as_json:
        bundles = [{"path": path, "predicates": kinds} for path, kinds in written.items()]
        print_json({"keyid": signer.public_key.keyid, "bundles": bundles})
    else:
        print(*(inert(f"Wrote {path}") for path in written), sep="\n")
