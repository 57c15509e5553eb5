"""The one list of rules for a process that runs a model. A rule applies to every role that it does not exempt.

What a process answered is no rule here: the feature that asked judges the answer.
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from harness.checks.driver import judge_driver
from harness.checks.ending import judge_crash, judge_ending
from harness.checks.evidence import RUN, TRACE, Process
from harness.checks.extra_models import judge_extras
from harness.checks.libraries import judge_load_errors, judge_own_libraries
from harness.checks.operations import judge_splits, judge_traced_operations
from harness.checks.outcome import Outcome, as_required, confirmed, failed_with, passed, unavailable, undecided, worst
from harness.checks.placement.check import (
    check_loaded_file,
    check_placement,
    disagreement_of,
    expectations_of,
    offload_of,
)
from harness.checks.placement.no_device import judge_no_device
from harness.parsers.rules.warnings import CHATML, NO_DRAFTING
from harness.schema.model import ExtraModel, Workload
from harness.schema.recipe import Expectations, Recipe, Witnesses
from harness.schema.record import Record
from harness.schema.results import Stage

Role = Literal["main", "canary", "server", "timed", "auxiliary", "watched", "log"]
"""`auxiliary` is a logit run, the scheduler's dump or llama-perplexity. `log` is what `explain` is given."""
ANY_PLACEMENT = Expectations(software_device=True)


class Wanted(NamedTuple):
    """What a process is held to. It is derived from the evidence, and not stored."""

    role: Role
    expect: Expectations
    backend: str | None = None
    """None allows every backend."""
    record: Record | None = None
    """It has the hashes of the binaries. None where any binaries will do."""
    witnesses: Witnesses = Witnesses()
    uses_template: bool = False
    extras: tuple[ExtraModel, ...] = ()
    vouched_splits: int = 0
    """Another run names the operations of a graph with this many splits."""

    @classmethod
    def by(cls, recipe: Recipe, role: Role, record: Record) -> "Wanted":
        """Return what a recipe wants of a process of the record's binaries."""
        own = cls(role, expectations_of(recipe), recipe.backend, record, recipe.witnesses)
        if role == "canary":
            return own._replace(uses_template=True)
        return own._replace(uses_template=(record.workload or Workload.CHAT).uses_template, extras=record.extra_models)


class ProcessRule(NamedTuple):
    name: str
    check: str
    """The name that it is reported under. Several rules may share one."""
    judge: Callable[[Process, Wanted], Outcome | None]
    exempt: Mapping[Role, str] = {}
    """The reason for each role that it does not apply to."""
    stage: Stage = "run"
    after: str | None = None
    """It is judged only if this check has passed."""
    is_fatal: bool = False
    """A process that fails it has nothing more to show, unless it was examined while it worked."""


def _judge_ending(process: Process, wanted: Wanted) -> Outcome:
    """A log alone has no exit status, so its errors tell how the process ended."""
    failure = process.log.failure if wanted.role == "log" else None
    return failed_with(RUN, failure) if failure else judge_ending(process)


def _judge_errors(process: Process, _: Wanted) -> Outcome | None:
    facts = process.log
    what = "a request that failed" if facts.failed_requests else "an error that the harness does not know"
    quoted = "; ".join(
        f"line {each.number}: {each.cite().text}" for each in facts.failed_requests or facts.unknown_errors
    )
    return undecided(RUN, f"the log has {what}, on {quoted}") if quoted else None


def _judge_libraries(process: Process, wanted: Wanted) -> Outcome:
    return judge_own_libraries(process.observation.loaded, wanted.record, offload_of(process).backend)


def _judge_model(process: Process, _: Wanted) -> Outcome:
    if process.observation.model_path is None and not process.traced:
        return undecided("model", "it was not noted which file should be loaded")
    return check_loaded_file(process) or passed("model", "the file that was loaded is the hashed one")


def _judge_placement(process: Process, wanted: Wanted) -> Outcome:
    offload, outcome = check_placement(process, wanted.expect, wanted.backend)
    # A log is brought to find what went wrong, so there a driver that failed counts even if no device was wanted.
    needs_none = wanted.expect.offload == "none" and wanted.role != "log"
    return (None if needs_none else judge_no_device(process, wanted.expect, wanted.backend, offload)) or outcome


def _judge_warnings(process: Process, wanted: Wanted) -> Outcome | None:
    """llama.cpp may warn that it goes on with something else than was asked for, such as another template."""
    facts = process.log
    matters = {CHATML: wanted.uses_template, NO_DRAFTING: facts.draft is not None}
    found = (each for each in facts.warnings if matters.get(each.rule, True))
    return next((failed_with("warnings", each.failure("run", (), facts.program)) for each in found), None)


def _judge_driver(process: Process, wanted: Wanted) -> Outcome:
    return as_required(judge_driver(process.observation.driver, offload_of(process)), wanted.witnesses.driver, "device")


def _judge_trace(process: Process, _: Wanted) -> Outcome | None:
    """Return None for a record from before the tracer, and for a disagreement, which `placement` reports."""
    if why := process.observation.why_untraced:
        return unavailable(TRACE, f"{why}; the log decides")
    if not process.traced or disagreement_of(process):
        return None
    if offload_of(process).source == "log":
        return unavailable(TRACE, "the trace does not show the placement; the log decides")
    tensors = {name for each in process.traced.weights for name, _ in each.facts.tensors}
    shown = f"the buffers of {len(tensors)} tensors{'' if process.traced.graphs else ' but no graph'}"
    return confirmed(TRACE, f"it shows {shown}, and the log does not differ")


def _judge_operations(process: Process, wanted: Wanted) -> Outcome | None:
    ran = judge_traced_operations(process, wanted.expect)
    return ran and as_required(ran, wanted.witnesses.operations, "placement")


def _for(reason: str, *roles: Role) -> dict[Role, str]:
    return dict.fromkeys(roles, reason)


_ONLY_A_LOG = _for("There is only a log: no process and no model file.", "log")
_SAME_BINARIES = "It has the main run's binaries and loader variables, and may end before it can be examined."
_OTHER_SETTINGS = _for(
    "It changes the settings on purpose. The main run has shown this for the real ones.", "auxiliary"
)
_NO_LOG = _for("Its output goes to the user, and not to a log.", "watched")
_UNTRACED = _for("The tracer would change the speed. The graph splits stand in for it.", "timed")

PROCESS_RULES = (
    ProcessRule(
        "backends load",
        "libraries",
        lambda process, wanted: judge_load_errors(process.observation.load_errors, wanted.record),
        _ONLY_A_LOG
        | _for("The main run has asked the same binaries.", "canary", "server", "timed", "auxiliary")
        | _for("The user's program cannot be started again to ask.", "watched"),
        is_fatal=True,
    ),
    ProcessRule("ending", RUN, _judge_ending, is_fatal=True),
    ProcessRule(
        "errors",
        RUN,
        _judge_errors,
        _NO_LOG
        | _for(
            "Its status and its answers show whether one mattered.", "main", "canary", "server", "timed", "auxiliary"
        ),
    ),
    ProcessRule("libraries", "libraries", _judge_libraries, _ONLY_A_LOG | _for(_SAME_BINARIES, "timed", "auxiliary")),
    ProcessRule("model", "model", _judge_model, _ONLY_A_LOG),
    ProcessRule("placement", "placement", _judge_placement),
    ProcessRule(
        "graph splits",
        "placement",
        lambda process, wanted: judge_splits(process, wanted.expect, wanted.vouched_splits),
        _OTHER_SETTINGS | _NO_LOG | _for("No second run names its operations, so no doubt could be cleared.", "canary"),
        after="placement",
    ),
    ProcessRule(
        "extra models",
        "extra_models",
        lambda process, wanted: judge_extras(process, wanted.extras, wanted.expect, wanted.backend),
        _OTHER_SETTINGS | _for("Each model in the trace is judged as a process of its own.", "watched"),
    ),
    ProcessRule("warnings", "warnings", _judge_warnings, _OTHER_SETTINGS | _NO_LOG),
    ProcessRule("driver", "driver", _judge_driver, _ONLY_A_LOG | _for(_SAME_BINARIES, "auxiliary"), "witness"),
    ProcessRule("trace", TRACE, _judge_trace, _ONLY_A_LOG | _UNTRACED | _OTHER_SETTINGS, "witness"),
    ProcessRule(
        "operations", "operations", _judge_operations, _ONLY_A_LOG | _UNTRACED | _OTHER_SETTINGS, "witness", "placement"
    ),
)


def judge_process(process: Process, wanted: Wanted) -> dict[str, Outcome]:
    """Return an outcome for each check that has something to say, by its name and in the order of the rules."""
    found: dict[str, Outcome] = {}
    for rule in PROCESS_RULES:
        if wanted.role in rule.exempt or (rule.after and found[rule.after].check.status != "pass"):
            continue
        why, outcome = process.missing.get(rule.check), rule.judge(process, wanted)
        every = (found.get(rule.check), undecided(rule.check, why) if why else None, outcome)
        if merged := worst(every) or found.get(rule.check) or outcome:
            found[rule.check] = merged
        if outcome and outcome.failure and rule.is_fatal and wanted.role not in ("server", "watched"):
            break
    return found


def judge_auxiliary(witness: str, name: str, process: Process, expect: Expectations) -> Outcome | None:
    """Return what keeps the process NAME from being a witness. Only a crash shows a fault: the rest leaves a doubt."""
    against = worst(judge_process(process, Wanted("auxiliary", expect)).values())
    return judge_crash(witness, process) or (against and undecided(witness, f"{against.check.detail}; see {name}.log"))
