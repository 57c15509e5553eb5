"""Whether a record is what its run wrote, and whether its evidence gives its verdict. It needs nothing else."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import BaseModel

from harness.errors import VERDICT_EXITS, Exit
from harness.parsers.lines import Log
from harness.parsers.server_answers import RequestError
from harness.records.run_folder import StoredEvidence, observed
from harness.records.store import RECORD, Stored, judge_hash
from harness.schema.printed import Audit, AuditResult
from harness.schema.record import EVIDENCE_FORMAT, Record
from harness.schema.results import Offload
from harness.system import files
from harness.verdicts import migrations
from harness.verdicts.findings import with_findings
from harness.verdicts.judge import CHECKS, Judgement, judge

if TYPE_CHECKING:
    from securesystemslib.signer import Key

EXITS = {"sound": Exit.PASS, "altered": Exit.FAIL, "untrusted": Exit.FAIL}
_UNREADABLE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    ArithmeticError,
    AttributeError,
    RecursionError,
    RequestError,
)
_BUILT_FROM = re.compile(r"\bbuild:? \d+ \(([0-9a-f]{7,40})\) with ")
_HEAD_CHARACTERS = 1 << 16
_SENTENCES = ("summary", "detail", "hint", "evidence", "excuse")
_AGAINST = ("fail", "contradicted", "inconclusive")


def audit(stored: Stored, trusted: Sequence["Key"] = ()) -> Audit:
    record = stored.record

    def found(result: AuditResult, *problems: str) -> Audit:
        return Audit(id=record.id, verdict=record.verdict, result=result, problems=problems)

    if changes := list(_changes(stored)):
        return found("altered", *changes)
    if record.finished is None and record.verdict == "inconclusive":
        return found("unfinished", "the run is still going, or was killed")
    disagreement: AuditResult = "altered" if record.judge == judge_hash() else "judged otherwise"
    try:
        derived, conflicts = _derive(stored)
    except _UNREADABLE as error:
        return found(disagreement, f"its evidence cannot be read: {str(error).partition(chr(10))[0]:.200}")
    if conflicts:
        return found(disagreement, *conflicts)
    signer = None
    if trusted:
        from harness.records.attest import signer_of

        if not (signer := signer_of(stored, trusted)):
            return found("untrusted", "no trusted key has signed this record")
    return found("sound").model_copy(update={**derived, "signed_by": signer})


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
        against = [check for check in record.checks if check.status in _AGAINST]
        if against or record.failure or record.exit_code != VERDICT_EXITS["pass"] or not record.finished:
            yield "it says pass, and its own checks, failure or exit code do not"


def _derive(stored: Stored) -> tuple[dict[str, tuple[str, ...]], list[str]]:
    """Judge the record again. Return the checks that were derived and that it lacks, and where the record differs."""
    record, root = stored.record, stored.path.parent
    # A record of this very judge cannot escape a check by claiming an older format.
    claimed = EVIDENCE_FORMAT if record.judge == judge_hash() else max(record.evidence_format, 2)
    old = migrations.OldEvidence(root, record) if migrations.is_old(record) else None
    evidence = old or StoredEvidence(root, record.model_copy(update={"evidence_format": claimed}))
    judgement = judge(evidence, table=migrations.CHECKS_OF_ANY_FORMAT)
    if old:
        conflicts, as_recorded = list(_old_conflicts(old, judgement)), old.taken_as_recorded(judgement)
    else:
        as_recorded = set()
        conflicts = [*_other_checks(record, judgement, ()), *_other_findings(record, with_findings(evidence))]
        conflicts += [*_other_failure(record, judgement), *_unjudged_evidence(record, judgement)]
    derived = tuple(dict.fromkeys(each.check.name for each in judgement.judged if each.check.name not in as_recorded))
    stated = {check.name for check in record.checks}
    lacks = tuple(rule.name for rule in judgement.lacking if rule.name not in stated and record.verdict == "pass")
    return {"derived": derived, "lacks": lacks}, [
        *conflicts,
        *_other_commit(record, evidence.parse("run.log", _logged_commit)),
    ]


def _other_checks(record: Record, judgement: Judgement, as_recorded: Collection[str]) -> Iterator[str]:
    """A record may state more failures and doubts than its evidence gives, such as a failed build. Nothing else."""
    stated = Counter((check.name, check.status) for check in record.checks)
    for outcome in judgement.judged:
        check = outcome.check
        stated[check.name, check.status] -= 1
        if stated[check.name, check.status] < 0 or (outcome.failure and record.verdict != "fail"):
            yield f"the evidence gives {check.status} for {check.name}: {check.detail}"
    for name, status in +stated:
        if status not in _AGAINST and name not in as_recorded:
            yield f"no evidence gives {status} for {name}"
    recorded = {check.name for check in record.checks if check.name in as_recorded}
    if record.verdict == "pass" and (missing := [name for name in judgement.missing if name not in recorded]):
        yield f"a pass needs the checks {', '.join(missing)}"


def _other_failure(record: Record, judgement: Judgement) -> Iterator[str]:
    """The gate reads a failure's stage to tell which cells it counts for."""
    found, stated = judgement.failure, record.failure
    if found and not (stated and (stated.class_, stated.stage) == (found.class_, found.stage)):
        yield f"the evidence gives a failure of class {found.class_}, in the stage {found.stage}"


def _unjudged_evidence(record: Record, judgement: Judgement) -> Iterator[str]:
    """A check that left evidence cannot be switched off afterwards, by an edit of the record's recipe or kind."""
    for rule in CHECKS:
        if observed(rule.name) in record.files and rule.name not in judgement.rules:
            yield f"{rule.name} left evidence, but the record's recipe does not ask for that check"


def _old_conflicts(old: migrations.OldEvidence, judgement: Judgement) -> Iterator[str]:
    """Such a run could be cut short before it judged all of its evidence."""
    record = old.record
    as_recorded, names = old.taken_as_recorded(judgement), {check.name for check in record.checks}
    judged = [each for each in judgement.judged if each.check.name not in as_recorded]
    if record.verdict == "pass":
        yield from _other_checks(record, replace(judgement, judged=tuple(judged)), as_recorded)
    else:
        # Today's guards may find a second fault in a run that had failed.
        judged = [each for each in judged if each.check.name in names and not (each.failure and record.failure)]
        yield from _other_checks(record, replace(judgement, judged=tuple(judged)), names)
    is_cut_short = record.verdict == "inconclusive" and record.exit_code != Exit.INCONCLUSIVE
    if record.kind != "check-server" and not (is_cut_short and record.offload == Offload()):
        yield from _other_placement(record, with_findings(old))
    yield from old.logs_that_differ()


def _other_findings(record: Record, found: Record) -> Iterator[str]:
    yield from _other_placement(record, found)
    for part in ("offload", "run", "server", "router", "bench", "comparison", "watch", "model", "extra_models"):
        if _facts(getattr(record, part)) != _facts(getattr(found, part)):
            yield f"the evidence gives another `{part}` part"


def _facts(part: BaseModel | tuple[BaseModel, ...] | None) -> object:
    """Return a part's data without its sentences, which a later harness may word differently."""
    if isinstance(part, tuple):
        return list(map(_facts, part))
    return part and _without_sentences(part.model_dump(mode="json"))


def _without_sentences(data: object) -> object:
    if isinstance(data, dict):
        return {key: _without_sentences(value) for key, value in data.items() if key not in _SENTENCES}
    return list(map(_without_sentences, data)) if isinstance(data, list) else data


def _other_placement(record: Record, found: Record) -> Iterator[str]:
    ours, theirs = found.offload, record.offload
    if (ours.placement, ours.backend, ours.devices) != (theirs.placement, theirs.backend, theirs.devices):
        names = ", ".join(each.description or each.name for each in ours.devices)
        yield f"the log shows placement {ours.placement}, on {names or 'the CPU'}"


def _logged_commit(log: Log) -> str | None:
    built = _BUILT_FROM.search(next(iter(log.pieces), "")[:_HEAD_CHARACTERS])
    return built and built[1]


def _other_commit(record: Record, logged: str | None) -> Iterator[str]:
    is_renamed = record.recipe and "LLAMA_BUILD_COMMIT" in record.recipe.build.options
    if record.source and logged and not (is_renamed or record.source.commit.startswith(logged)):
        yield f"the log is of commit {logged}"
