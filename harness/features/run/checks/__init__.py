"""The checks of the main run and of the canary's runs."""

from collections.abc import Iterable, Iterator

from harness.checks.answers import VISION, judge_images
from harness.checks.ending import judge_crash
from harness.checks.evidence import RUN, Evidence, Process, process_of, recipe_of
from harness.checks.operations import has_traced_graphs, judge_operations
from harness.checks.outcome import Outcome, as_required, unavailable, undecided, worst
from harness.checks.placement.buffer_sizes import may_hide_host_operations
from harness.checks.placement.check import expectations_of
from harness.checks.process import Wanted, judge_auxiliary, judge_process
from harness.checks.scope import CheckRule, Condition, Scope, rows_of_a_process
from harness.features.run.checks import canary, each_device
from harness.features.run.checks.reply import check_reply, tokens_of
from harness.parsers.trace import last_graph
from harness.schema.build import APP, BINDING, SERVER
from harness.schema.model import Workload
from harness.schema.observation import Observation
from harness.schema.recipe import CANARY, Recipe

OPERATIONS = "operations"


def check_run(evidence: Evidence, name: str = RUN, recipe: Recipe | None = None) -> list[Outcome]:
    """Return the checks of a process that does the recipe's workload: those of any process, and of its answers."""
    if (process := process_of(evidence, name)) is None:
        return []
    recipe, workload = recipe or recipe_of(evidence), evidence.record.workload or Workload.CHAT
    vouched = splits_of(process) if recipe.witnesses.operations != "off" else 0  # by the second run
    wanted = Wanted.by(recipe, "main", evidence.record)._replace(vouched_splits=vouched)
    found = evidence.reuse(judge_process, process, wanted)
    if "placement" not in found:
        return [*found.values()]
    reply = check_reply(process, recipe, workload)
    images = [judge_images(VISION, process.observation.answers.images)] if workload is Workload.VISION else []
    return [*found.values(), reply, *(() if reply.failure else images)]


def check_operations(evidence: Evidence) -> Iterator[Outcome]:
    """The main run's trace names the operations or, without one, the scheduler's dump in a second run."""
    yield from (each for each in check_run(evidence) if each.check.name == OPERATIONS)
    if not ((process := process_of(evidence, OPERATIONS)) and (first := process_of(evidence, RUN))):
        return
    seen, recipe = process.observation, recipe_of(evidence)
    expect = expectations_of(recipe)
    if seen.status == 0 and (tokens_of(process) >= 2 or seen.answers.results):
        named = judge_operations(evidence.parse(f"{OPERATIONS}.log", last_graph, seen.log_format), expect)
        outcome = worst([named, judge_auxiliary(OPERATIONS, OPERATIONS, process, expect)]) or named
    else:
        why = f"the second run decoded no token; see {OPERATIONS}.log"
        outcome = judge_crash(OPERATIONS, process) or unavailable(OPERATIONS, why)
    outcome = as_required(outcome, recipe.witnesses.operations, "placement")
    is_in_doubt = expect.offload == "full" and may_hide_host_operations(first.log.load)
    if is_in_doubt and outcome.check.status == "unavailable" and not outcome.failure:
        outcome = undecided(OPERATIONS, f"each block may run an operation on the CPU, and {outcome.check.detail}")
    yield outcome


def vouched_splits(evidence: Evidence, outcomes: Iterable[Outcome], name: str = RUN) -> int:
    """Return the splits of the process NAME, if `outcomes` confirm its operations."""
    is_confirmed = any((each.check.name, each.check.status) == (OPERATIONS, "confirmed") for each in outcomes)
    return splits_of(process) if is_confirmed and (process := process_of(evidence, name)) else 0


def splits_of(process: Process) -> int:
    return process.log.load.splits.value if process.log.load.splits else 0


def _judges_operations(scope: Scope) -> bool:
    return scope.runs and (scope.recipe.witnesses.operations != "off" or has_traced_graphs(process_of(scope, RUN)))


def _has_an_idle_server(scope: Scope) -> bool:
    """A pass is for the whole artifact, so its server must answer too."""
    record, run = scope.record, scope.read(RUN, Observation)
    has_one = scope.verifies and record.artifact and record.build and {SERVER, APP} & record.build.files.keys()
    return bool(has_one and not scope.serves and run and run.program not in (SERVER, BINDING))


def _answer(name: str, applies: Condition, *explained_by: str) -> CheckRule:
    def judge(scope: Scope) -> Iterable[Outcome]:
        return (each for each in scope.once(check_run) if each.check.name == name)

    return CheckRule(name, "run", judge, applies, explained_by=explained_by)


_OF_THE_RUN = rows_of_a_process(check_run, lambda scope: scope.runs)
del _OF_THE_RUN[OPERATIONS]  # its row below has the second run too
for _name in (RUN, "placement"):
    _OF_THE_RUN[_name] = _OF_THE_RUN[_name]._replace(explained_by=(each_device.NAME,))

ROWS = (
    *(row for row in _OF_THE_RUN.values() if row.stage == "run"),
    _answer("reply", lambda scope: scope.runs, each_device.NAME, "server.template"),
    _answer(VISION, lambda scope: scope.runs and scope.workload is Workload.VISION),
    *(row for row in _OF_THE_RUN.values() if row.stage != "run"),
    CheckRule(
        CANARY,
        "canary",
        canary.check_canary,
        lambda scope: scope.runs and scope.recipe.model.path != CANARY,
        explained_by=(each_device.NAME,),
    ),
    CheckRule(
        each_device.NAME,
        "canary",
        each_device.check_each_device,
        lambda scope: scope.runs and len(each_device.devices_of_the_run(scope)) > 1,
        since=4,
    ),
    CheckRule(
        canary.NO_FLASH_ATTENTION,
        "canary",
        canary.check_without_flash_attention,
        lambda scope: scope.verifies and canary.may_change_attention(scope.recipe),
        since=2,
    ),
    CheckRule(canary.SERVED, "canary", canary.check_served, _has_an_idle_server, since=5),
    CheckRule(OPERATIONS, "witness", check_operations, _judges_operations, followed_by=("arithmetic", "backend_ops")),
)
