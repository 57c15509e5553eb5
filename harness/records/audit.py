"""Whether a record is what its run wrote, and whether its evidence gives its verdict. It needs nothing else."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from harness.checks.outcome import Outcome
from harness.errors import VERDICT_EXITS, Exit
from harness.records.rejudging import Evidence, checks_of_a_pass
from harness.records.store import RECORD, Stored, judge_hash
from harness.schema.audit import Audit, Result
from harness.schema.offload import Offload
from harness.schema.record import Record
from harness.system import files

if TYPE_CHECKING:
    from securesystemslib.signer import Key

EXITS = {"sound": Exit.PASS, "altered": Exit.FAIL, "untrusted": Exit.FAIL}
_WITNESSES = ("driver", "operations", "arithmetic", "backend_ops")


def audit(stored: Stored, trusted: Sequence["Key"] = ()) -> Audit:
    record = stored.record

    def found(result: Result, *problems: str) -> Audit:
        return Audit(id=record.id, verdict=record.verdict, result=result, problems=problems)

    if changes := list(_changes(stored)):
        return found("altered", *changes)
    if record.finished is None and record.verdict == "inconclusive":
        return found("unfinished", "the attempt is still running, or was killed")
    disagreement: Result = "altered" if record.judge == judge_hash() else "judged otherwise"
    try:
        evidence = Evidence(record, stored.path.parent)
        outcomes = list(evidence.outcomes())
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        return found(disagreement, f"its evidence cannot be read: {str(error).partition(chr(10))[0]:.200}")
    if conflicts := [
        *_conflicts(record, outcomes),
        *_other_placement(record, evidence),
        *_other_commit(record, evidence),
    ]:
        return found(disagreement, *conflicts)
    signer = None
    if trusted:
        from harness.records.attest import signer_of

        if not (signer := signer_of(stored, trusted)):
            return found("untrusted", "no trusted key has signed this record")
    derived = tuple(dict.fromkeys(outcome.check.name for outcome in outcomes))
    return found("sound").model_copy(update={"derived": derived, "signed_by": signer})


def _changes(stored: Stored) -> Iterator[str]:
    record = stored.record
    if not stored.is_sealed:
        yield f"{stored.path.name} was edited after it was written"
    for name, digest in record.files.items():
        path = stored.path.parent / name
        if "/" in name or "\0" in name or path.is_symlink() or not path.is_file():
            yield f"{name} is missing"
        elif files.sha256(path) != digest:
            yield f"{name} was changed"
    for path in stored.path.parent.glob("*.observed.json") if record.finished and stored.path.name == RECORD else ():
        if path.name not in record.files and not path.name.startswith("."):
            yield f"{path.name} was left out of the record"
    if record.verdict == "pass":
        against = [check for check in record.checks if check.status in ("fail", "contradicted", "inconclusive")]
        if against or record.failure or record.exit_code != VERDICT_EXITS["pass"] or not record.finished:
            yield "it says pass, and its own checks, failure or exit code do not"


def _conflicts(record: Record, outcomes: Sequence[Outcome]) -> Iterator[str]:
    stated = {(check.name, check.status) for check in record.checks}
    names = {name for name, _ in stated}
    for outcome in outcomes:
        check = outcome.check
        # An attempt that was cut short may have evidence that it never got to judge.
        differs = (check.name, check.status) not in stated and (check.name in names or record.verdict == "pass")
        if differs or (outcome.failure and record.verdict == "pass"):
            yield f"the evidence gives {check.status} for {check.name}: {check.detail}"
    if record.verdict != "pass":
        return
    # Only a witness can be unavailable, and so can the placement of a server whose log was not given.
    optional = (*_WITNESSES, *(["server.placement"] if record.kind == "check-server" else ()))
    met = {name for name, status in stated if status == "pass" or name in optional}
    if missing := [name for name in checks_of_a_pass(record) if name not in met]:
        yield f"a pass needs the checks {', '.join(missing)}"
    witnesses = record.recipe.witnesses.model_dump() if record.recipe and record.run else {}
    yield from (
        f"the {name} witness is required"
        for name, how in witnesses.items()
        if how == "required" and (name, "confirmed") not in stated
    )


def _other_placement(record: Record, evidence: Evidence) -> Iterator[str]:
    if record.verdict == "inconclusive" and record.exit_code != Exit.INCONCLUSIVE and record.offload == Offload():
        return  # it was cut short before it read the log
    if (found := evidence.offload) and (found.placement, found.backend, found.devices) != (
        record.offload.placement,
        record.offload.backend,
        record.offload.devices,
    ):
        names = ", ".join(each.description or each.name for each in found.devices)
        yield f"the log shows placement {found.placement}, on {names or 'the CPU'}"


def _other_commit(record: Record, evidence: Evidence) -> Iterator[str]:
    is_renamed = record.recipe and "LLAMA_BUILD_COMMIT" in record.recipe.build.options
    if record.source and evidence.commit and not (is_renamed or record.source.commit.startswith(evidence.commit)):
        yield f"the log is of commit {evidence.commit}"
