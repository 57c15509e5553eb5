"""The `audit` command: several records, and whether a file is the one that they verified."""

from collections.abc import Sequence
from pathlib import Path

from harness.errors import Exit, HarnessError, UsageError
from harness.records import store
from harness.records.fingerprint import hash_file
from harness.records.store import Stored
from harness.schema.printed import Audit
from harness.schema.record import Record
from harness.schema.results import Reason
from harness.verdicts.audit import EXITS, audit


def read_for_audit(run: Path) -> Stored:
    """Read a record. A damaged one fails the audit; a wrong path or a newer format is a usage error."""
    try:
        return store.read(run)
    except UsageError as error:
        is_there = (run / store.RECORD).exists() or (run.name == store.RECORD and run.exists())
        if is_there and error.reason != Reason.NEWER_FORMAT:
            raise HarnessError(error.summary, "The record is damaged. Fetch it again, or run again.") from None
        raise


def audit_runs(records: Sequence[Stored], trust: Sequence[Path], artifact: Sequence[Path]) -> list[Audit]:
    trusted = []
    if trust:
        from harness.records.attest import load_trusted  # imports cryptography

        trusted = [load_trusted(path) for path in trust]
    if not artifact:
        return [audit(each, trusted) for each in records]
    digests = {path: hash_file(path) for path in artifact}
    if unread := [path for path, digest in digests.items() if not digest]:
        raise UsageError(f"--artifact {unread[0]}: not a file that can be read", "Give the archive, wheel or model.")
    return [_with_artifact(audit(each, trusted), each.record, set(digests.values())) for each in records]


def _with_artifact(found: Audit, record: Record, digests: set[str | None]) -> Audit:
    parts = (record.artifact, record.model, *(record.model.shards if record.model else ()))
    parts += tuple(each.identity for each in record.extra_models)
    hashes = {part.sha256 for part in parts if part} | set(record.artifact.parts.values() if record.artifact else ())
    # A control of `self-test` has a planted fault, and its result says nothing about the file.
    if digests - hashes or record.self_test not in (None, "recipe"):
        build = record.build
        may_be_of_it = (
            record.evidence_format < 4 and build and (record.kind == "build" or build.pack or not record.source)
        )
        return found.model_copy(
            update={"artifact": "no hash" if may_be_of_it and not record.artifact and digests - hashes else "another"}
        )
    archives = record.artifact.parts if record.artifact else {}
    others = tuple(name for name, each in archives.items() if each not in digests and digests & {*archives.values()})
    has_passed = found.result == "sound" and (record.kind, record.verdict) == ("verify", "pass")
    return found.model_copy(update={"artifact": "passed" if has_passed else "not passed", "verified_with": others})


def exit_code(found: Sequence[Audit]) -> Exit:
    """With a file, one run must have passed with it, and no run with it may have failed or been inconclusive."""
    codes = {EXITS.get(each.result, Exit.INCONCLUSIVE) for each in found}
    if found[0].artifact:
        is_against = any(each.artifact == "not passed" and each.verdict != "pass" for each in found)
        answers = {each.artifact for each in found}
        if is_against or "passed" not in answers:
            codes.add(Exit.INCONCLUSIVE if "no hash" in answers and not is_against else Exit.FAIL)
    return next(code for code in (Exit.FAIL, Exit.INCONCLUSIVE, Exit.PASS) if code in codes)
