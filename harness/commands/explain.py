"""Someone else's log, judged by the same code as our own runs."""

from itertools import chain

from harness.checks.evidence import Process
from harness.checks.placement.check import SHOW_MORE, check_placement
from harness.parsers.build_failures import is_of_a_build
from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts
from harness.parsers.log_facts import LogFacts
from harness.schema.explanation import Explanation
from harness.schema.observation import Observation
from harness.schema.recipe import Expectations

_ONLY_A_BUILD = (
    "the log is of a build, and shows no error. Only a run shows placement: "
    "try the binaries with `llama-harness verify RECIPE --bin-dir DIR`"
)
_HEAD = 1 << 18
"""A build shows itself within this many characters."""


def explain_log(log: Log, expect: Expectations | None = None, backend: str | None = None) -> Explanation:
    """Without `expect`, any placement that the log shows is fine, a software device included."""
    head, log = _peek(log)
    facts = read_facts(log)
    seen = Observation(log_format="foreign", status=None, model_path=None, table=None)
    offload, outcome = check_placement(Process(seen, facts), expect or Expectations(software_device=True), backend)
    # A build with several backends may lack one driver and run on another.
    if failure := facts.failure or (None if offload.devices else facts.device_failure) or outcome.failure:
        return Explanation(offload=offload, failure=failure, verdict="fail")
    if outcome.check.status == "pass":
        return Explanation(offload=offload, failure=None, verdict="pass")
    doubt = outcome.check.detail
    if offload.placement == "unknown":
        doubt = _ONLY_A_BUILD if not _shows_a_run(facts) and is_of_a_build(head) else f"{doubt}. {SHOW_MORE}"
        offload = offload.model_copy(update={"summary": doubt})
    return Explanation(offload=offload, failure=None, verdict="inconclusive", doubt=doubt)


def _peek(log: Log) -> tuple[Log, Log]:
    """Return a log's start, and the whole log still unread."""
    pieces, start = iter(log.pieces), ""
    while len(start) < _HEAD and (piece := next(pieces, None)) is not None:
        start += piece
    return Log(log.name, [start[:_HEAD]]), Log(log.name, chain([start], pieces))


def _shows_a_run(facts: LogFacts) -> bool:
    load = facts.load
    return bool(load.start or load.claim or load.weights or facts.devices or facts.no_gpu or facts.ran)
