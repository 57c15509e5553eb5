"""Someone else's log, judged by the same code as our own runs."""

from itertools import chain

from harness.checks.placement.buffer_sizes import may_hide_host_kv_cache
from harness.checks.placement.expectations import judge_expectations
from harness.checks.placement.from_log import judge_placement
from harness.parsers.build_failures import is_of_a_build
from harness.parsers.lines import Log
from harness.parsers.llama_log import read_facts
from harness.parsers.log_facts import LogFacts
from harness.schema.explanation import Explanation
from harness.schema.recipe import Expectations

_SHOW_MORE = "Give the whole log of a run with -lv 4 (-v for llama-bench and older builds, verbose=True in Python)"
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
    offload = judge_placement(facts)
    # A build with several backends may lack one driver and run on another.
    if failure := facts.failure or (None if offload.devices else facts.device_failure):
        return Explanation(offload=offload, failure=failure, verdict="fail")
    if offload.placement == "unknown":
        only_a_build = not _shows_a_run(facts) and is_of_a_build(head)
        summary = _ONLY_A_BUILD if only_a_build else f"{offload.summary}. {_SHOW_MORE}"
        offload = offload.model_copy(update={"summary": summary})
    outcome = judge_expectations(offload, expect or Expectations(software_device=True), backend)
    if outcome.check.status == "inconclusive":
        return Explanation(offload=offload, failure=None, verdict="inconclusive", doubt=outcome.check.detail)
    wants_kv_cache = expect and expect.offload == "full" and not expect.host_kv_cache
    if not outcome.failure and wants_kv_cache and may_hide_host_kv_cache(facts.load):
        doubt = f"the log does not show where the KV cache is. {_SHOW_MORE}"
        return Explanation(offload=offload, failure=None, verdict="inconclusive", doubt=doubt)
    return Explanation(offload=offload, failure=outcome.failure, verdict="fail" if outcome.failure else "pass")


def _peek(log: Log) -> tuple[Log, Log]:
    """A log's start, and the whole log still unread."""
    pieces, start = iter(log.pieces), ""
    while len(start) < _HEAD and (piece := next(pieces, None)) is not None:
        start += piece
    return Log(log.name, [start[:_HEAD]]), Log(log.name, chain([start], pieces))


def _shows_a_run(facts: LogFacts) -> bool:
    load = facts.load
    return bool(load.start or load.claim or load.weights or facts.devices or facts.no_gpu or facts.ran)
