"""Every check, in the order of the report. A new check is a row here."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from harness.checks import answers, bisection, extra_models, operations, portability, requests, trace, warnings
from harness.checks.evidence import Evidence, process_of, recipe_of, workload_of
from harness.checks.outcome import Outcome
from harness.checks.process import RUN, check_process
from harness.features.arithmetic.checks import arithmetic, backend_ops
from harness.features.artifacts import checks as build
from harness.features.originals.checks import outputs, tokenizer, weights
from harness.features.run.checks import canary, each_device
from harness.features.server.checks import (
    adapters,
    callers,
    chat,
    client,
    identity,
    placement,
    score,
    template,
    workloads,
)
from harness.features.speed.checks import reference_speeds, speed
from harness.features.watch.checks import check_watch
from harness.schema.logits import ComparedLogits
from harness.schema.recipe import CANARY, Recipe
from harness.schema.results import Stage
from harness.schema.server_observations import FailedRequest
from harness.schema.workload import Workload

Need = Literal["off", "optional", "required"]
Condition = Callable[[Evidence], object]
Judge = Callable[[Evidence], Iterable[Outcome]]


class CheckRule(NamedTuple):
    name: str
    stage: Stage
    need: Callable[[Evidence], Need]
    judge: Judge
    """Yields nothing until there is evidence. A few checks yield one outcome for each device or reference."""
    explained_by: tuple[str, ...] = ()
    """Later checks that may show the cause of this one's failure. The first of them that fails is reported."""
    followed_by: tuple[str, ...] = ()
    """Other later checks that still run if this one fails."""
    since: int = 1
    """The first evidence format whose records must have this check."""


def _need(*conditions: Condition, optional: Condition = lambda _: False) -> Callable[[Evidence], Need]:
    def need(evidence: Evidence) -> Need:
        if not all(condition(evidence) for condition in conditions):
            return "off"
        return "optional" if optional(evidence) else "required"

    return need


def _kind(*kinds: str) -> Condition:
    return lambda evidence: evidence.record.kind in kinds


def _recipe(setting: Callable[[Recipe], object]) -> Condition:
    return lambda evidence: setting(recipe_of(evidence))


def _has_original(evidence: Evidence) -> bool:
    model = evidence.record.model
    return bool(recipe_of(evidence).model.original or (model and any(s.step == "convert" for s in model.lineage)))


def _has_own_model(evidence: Evidence) -> bool:
    """`check-server` reads the weights of a model that it is given."""
    if not (_runs(evidence) or _kind("check-server")(evidence)):
        return False
    return recipe_of(evidence).model.path != CANARY or bool(evidence.record.extra_models)


def is_deep(recipe: Recipe) -> bool:
    return recipe.witnesses.arithmetic != "off"


def _workload(workload: Workload) -> Condition:
    return lambda evidence: workload_of(evidence) is workload


def _chats(evidence: Evidence) -> bool:
    return workload_of(evidence).uses_template


def _generates(evidence: Evidence) -> bool:
    return workload_of(evidence).generates


def _serves(evidence: Evidence) -> bool:
    kind = evidence.record.kind
    return kind == "check-server" or (kind == "verify" and recipe_of(evidence).server is not None)


def _has_binaries(evidence: Evidence) -> bool:
    kind = evidence.record.kind
    return kind in ("build", "verify", "bench", "tune") or bool(kind == "check-server" and recipe_of(evidence).artifact)


def _is_deep(evidence: Evidence) -> bool:
    """Whether the arithmetic witness has run. In records of earlier releases it came without the server's checks."""
    return evidence.read(arithmetic.OBSERVED, ComparedLogits) is not None


def _compares_quickly(recipe: Recipe) -> bool:
    """The arithmetic witness has the quick cases among its own."""
    return recipe.expected_offload != "none" and recipe.witnesses.arithmetic == "off"


def _measures(evidence: Evidence) -> bool:
    kind = evidence.record.kind
    return kind in ("bench", "compare", "tune") or (kind == "verify" and recipe_of(evidence).bench is not None)


_runs = _kind("verify", "bench", "tune")
_watches = _kind("watch")
_runs_or_watches = _kind("verify", "bench", "tune", "watch")


def _of_the_run(name: str, stage: Stage = "run", explained_by: tuple[str, ...] = ()) -> CheckRule:
    def judge(evidence: Evidence) -> Iterator[Outcome]:
        found = check_watch(evidence) if _watches(evidence) else check_process(evidence, RUN, recipe_of(evidence))
        return (each for each in found if each.check.name == name)

    return CheckRule(name, stage, _need(_runs_or_watches), judge, explained_by)


def _of_the_server(name: str, own: Judge, *conditions: Condition, optional: Condition = lambda _: False) -> CheckRule:
    def judge(evidence: Evidence) -> Iterable[Outcome]:
        request = evidence.read(requests.FAILED_REQUEST, FailedRequest)
        return [requests.explain_request(evidence, request)] if request and request.check == name else own(evidence)

    return CheckRule(name, "server", _need(_serves, *conditions, optional=optional), judge)


def _of_a_workload(workload: Workload) -> CheckRule:
    """A chat server is sent images if it says that it takes them."""
    name, judge, is_chosen = (
        workloads.name_of(workload),
        partial(workloads.check_workload, workload),
        _workload(workload),
    )
    return _of_the_server(
        name,
        judge,
        _chats if workload is Workload.VISION else is_chosen,
        optional=lambda evidence: not is_chosen(evidence),
    )


def _of_a_witness(name: str, judge: Judge, *followed_by: str) -> CheckRule:
    is_on = _recipe(lambda recipe: getattr(recipe.witnesses, name) not in ("off", ()))
    return CheckRule(name, "witness", _need(_runs, is_on), judge, followed_by=followed_by)


def _judges_operations(evidence: Evidence) -> bool:
    if _watches(evidence):
        return True
    return recipe_of(evidence).witnesses.operations != "off" or operations.has_traced_graphs(process_of(evidence, RUN))


def _check_operations(evidence: Evidence) -> Iterable[Outcome]:
    second = operations.check_second_run(evidence, process_of(evidence, RUN))
    return (*_of_the_run(operations.NAME).judge(evidence), *second)


CHECKS: tuple[CheckRule, ...] = (
    CheckRule(build.NAME, "build", _need(_kind("build", "verify", "bench", "tune")), build.check_build),
    CheckRule(
        build.ARTIFACT,
        "build",
        _need(_has_binaries, _recipe(lambda recipe: recipe.artifact and recipe.artifact.sha256)),
        build.check_artifact,
    ),
    CheckRule(
        portability.NAME, "build", _need(_has_binaries, _recipe(portability.has_limits)), portability.check_portability
    ),
    CheckRule(weights.NAME, "model", _need(_has_own_model), weights.check_weights, since=4),
    CheckRule(tokenizer.NAME, "model", _need(_runs, _has_original), tokenizer.check_tokenizer),
    _of_the_run(RUN, explained_by=(each_device.NAME,)),
    _of_the_run("libraries"),
    _of_the_run("model"),
    _of_the_run("placement", explained_by=(each_device.NAME,)),
    _of_the_run(extra_models.NAME)._replace(
        need=_need(_runs, optional=lambda evidence: not evidence.record.extra_models)
    ),
    _of_the_run(warnings.NAME)._replace(need=_need(_runs, optional=_runs)),
    _of_the_run("reply", explained_by=(each_device.NAME, template.NAME))._replace(need=_need(_runs)),
    _of_the_run(answers.VISION)._replace(need=_need(_runs, _workload(Workload.VISION))),
    _of_the_run("driver", "witness"),
    _of_the_run(trace.NAME, "witness")._replace(need=_need(_runs_or_watches, optional=_runs)),
    CheckRule(
        CANARY,
        "canary",
        _need(_runs, _recipe(lambda recipe: recipe.model.path != CANARY)),
        canary.check_canary,
        explained_by=(each_device.NAME,),
    ),
    CheckRule(
        each_device.NAME,
        "canary",
        _need(_runs, each_device.has_several_devices),
        each_device.check_each_device,
        since=3,
    ),
    CheckRule(
        canary.NO_FLASH_ATTENTION,
        "canary",
        _need(_kind("verify"), _recipe(canary.may_change_attention)),
        canary.check_without_flash_attention,
    ),
    CheckRule(
        operations.NAME,
        "witness",
        _need(_runs_or_watches, _judges_operations),
        _check_operations,
        followed_by=(arithmetic.NAME, backend_ops.NAME),
    ),
    CheckRule(
        arithmetic.QUICK,
        "witness",
        _need(_kind("verify"), _recipe(_compares_quickly)),
        arithmetic.check_quick,
        followed_by=(backend_ops.NAME,),
    ),
    _of_a_witness(arithmetic.NAME, arithmetic.check_arithmetic, backend_ops.NAME),
    CheckRule(
        outputs.NAME, "witness", _need(_kind("verify"), _has_original, _recipe(is_deep)), outputs.check_outputs, since=4
    ),
    _of_a_witness(backend_ops.NAME, backend_ops.check_backend_ops),
    # `tune` may try settings that fail. It has this check only if no settings gave a speed.
    CheckRule(speed.BENCH, "bench", _need(_measures, optional=_kind("tune")), speed.check_bench),
    CheckRule(
        reference_speeds.NAME,
        "bench",
        _need(_kind("verify", "bench"), _recipe(lambda recipe: recipe.bench and recipe.bench.references)),
        speed.check_references,
    ),
    CheckRule(speed.COMPARE, "bench", _need(_kind("compare")), speed.check_comparison),
    CheckRule(speed.TUNE, "bench", _need(_kind("tune")), speed.check_tuning),
    CheckRule(bisection.NAME, "run", _need(_kind("bisect")), bisection.check_bisection),
    _of_the_server(requests.HEALTH, requests.check_health),
    _of_the_server(identity.NAME, identity.check_identity),
    _of_the_server(adapters.NAME, adapters.check_adapters, optional=adapters.has_no_adapters),
    _of_the_server(
        workloads.EXTRAS,
        workloads.check_extras,
        _kind("check-server"),
        optional=lambda evidence: not workloads.named_extras(evidence),
    ),
    _of_the_server(placement.NAME, placement.check_server_placement),
    _of_the_server(warnings.OF_SERVER, placement.check_server_warnings, optional=_serves),
    _of_the_server(placement.LIBRARIES, placement.check_server_libraries, _has_binaries),
    _of_the_server(tokenizer.OF_SERVER, tokenizer.check_server_tokenizer, _has_original),
    _of_the_server(template.NAME, template.check_template, _chats),
    _of_the_server(chat.NAME, chat.check_chat, _chats),
    *map(_of_a_workload, workloads.CHECKED),
    _of_the_server(callers.CALLERS, callers.check_callers, _is_deep, _generates),
    _of_the_server(callers.CACHE, callers.check_cache, _is_deep, _generates),
    _of_the_server(client.NAME, client.check_client, _recipe(lambda recipe: recipe.server and recipe.server.client)),
    _of_the_server(score.NAME, score.check_score, _recipe(lambda recipe: recipe.server and recipe.server.held_out)),
)
RULES = {rule.name: rule for rule in CHECKS}
