"""Someone else's log, judged by the same code as our own runs."""

from itertools import chain

from harness.checks.evidence import Process
from harness.checks.extra_models import judge_logged_projector
from harness.checks.outcome import first_failure
from harness.checks.placement.check import ask_for_more, check_placement
from harness.checks.warnings import judge_warnings
from harness.parsers.build_failures import is_of_a_build
from harness.parsers.exports import why_unreadable
from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts
from harness.parsers.log_facts import LogFacts
from harness.schema.explanation import Explanation
from harness.schema.observation import Observation
from harness.schema.offload import Offload
from harness.schema.recipe import Expectations
from harness.schema.results import Failure
from harness.schema.workload import ENCODERS

_ONLY_A_BUILD = (
    "the log is of a build, and shows no error. Only a run shows placement: "
    "try the binaries with `llama-harness verify RECIPE --bin-dir DIR`"
)
_HEAD = 1 << 18
"""A build shows itself within this many characters."""


def explain_log(log: Log, expect: Expectations | None = None, backend: str | None = None) -> Explanation:
    """Without `expect`, any placement that the log shows is fine, a software device included."""
    start, log = _peek(log)
    if doubt := why_unreadable(start):
        return Explanation(offload=Offload(summary=doubt), failure=None, verdict="inconclusive", doubt=doubt)
    head = Log(log.name, [start])
    facts = read_facts(log)
    seen = Observation(log_format="foreign", status=None, model_path=None, table=None)
    wanted = expect or Expectations(software_device=True)
    offload, outcome = check_placement(Process(seen, facts), wanted, backend)
    warned = judge_warnings(facts, uses_template=facts.load.shape.get("arch") not in ENCODERS)
    projector = judge_logged_projector(facts, wanted, backend)
    others = first_failure(filter(None, [warned, outcome, projector]))
    if failure := facts.failure or _driver_failure(facts, offload, backend) or others:
        return Explanation(offload=offload, failure=failure, verdict="fail")
    if outcome.check.status == "pass" and not (facts.unknown_errors or facts.failed_requests):
        return Explanation(offload=offload, failure=None, verdict="pass")
    doubt = outcome.check.detail
    if errors := facts.failed_requests or facts.unknown_errors:
        quoted = "; ".join(f"line {each.number}: {each.cite().text}" for each in errors)
        what = "a request that failed" if facts.failed_requests else "an error that the harness does not know"
        doubt = f"the log has {what}, on {quoted}"
    elif offload.placement == "unknown":
        doubt = _ONLY_A_BUILD if not _shows_a_run(facts) and is_of_a_build(head) else f"{doubt}. {ask_for_more(facts)}"
    if offload.placement == "unknown":
        offload = offload.model_copy(update={"summary": doubt})
    return Explanation(offload=offload, failure=None, verdict="inconclusive", doubt=doubt)


def _driver_failure(facts: LogFacts, offload: Offload, backend: str | None) -> Failure | None:
    """A build with several backends may lack one driver and run on another."""
    if backend:
        return None if offload.backend == backend else facts.device_failures.get(backend)
    return None if offload.devices else next(iter(facts.device_failures.values()), None)


def _peek(log: Log) -> tuple[str, Log]:
    """Return a log's start, and the whole log still unread."""
    pieces, start = iter(log.pieces), ""
    while len(start) < _HEAD and (piece := next(pieces, None)) is not None:
        start += piece
    return start[:_HEAD], Log(log.name, chain([start], pieces))


def _shows_a_run(facts: LogFacts) -> bool:
    load = facts.load
    return bool(load.start or load.claim or load.weights or facts.devices or facts.no_gpu or facts.ran)
