"""The `attest` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.cli.audit import read_for_audit
from harness.cli.options import RUN_HELP
from harness.cli.output import print_json, reporting_errors
from harness.errors import HarnessError
from harness.reports.text import inert


def attest(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help=RUN_HELP)],
    key: Annotated[Path, Option("--key", metavar="FILE", help="A private key: Ed25519, ECDSA or RSA.")],
    as_json: options.Json = False,
) -> None:
    """Write signed in-toto statements beside records: SLSA provenance for the build, a test result for the run.

    Example: llama-harness attest logs/2026* --key release.pem
    """
    from harness.records import attest as signing
    from harness.verdicts import audit as auditing

    with reporting_errors(as_json):
        signer, records = signing.load_signer(key), [read_for_audit(run) for run in runs]
        for found in map(auditing.audit, records):
            if found.result != "sound":
                raise HarnessError(
                    f"{found.id} is {found.result}: {found.problems[0]}", "Leave it out. Nothing was signed."
                )
        written = {str(each.path.with_name(signing.BUNDLE)): signing.attest(each, signer) for each in records}
    if as_json:
        bundles = [{"path": path, "predicates": kinds} for path, kinds in written.items()]
        print_json({"keyid": signer.public_key.keyid, "bundles": bundles})
    else:
        print(*(inert(f"Wrote {path}") for path in written), sep="\n")
