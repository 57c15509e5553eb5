"""The rules of a process, for a server. Those without a row of their own are reported as `server.placement`."""

from collections.abc import Iterator

from harness.checks.evidence import RUN, Evidence, Process, process_of, target_of
from harness.checks.libraries import judge_libraries
from harness.checks.outcome import Outcome, passed, unavailable, undecided, worst
from harness.checks.placement.check import offload_of
from harness.checks.process import Wanted, judge_process
from harness.checks.requests import HEALTH, LOG
from harness.checks.scope import Scope
from harness.features.run.checks import check_operations, vouched_splits
from harness.features.server.checks import identity
from harness.features.server.checks.log_tie import why_impossible, why_untied
from harness.schema.observation import LoadedFiles
from harness.schema.results import Offload
from harness.schema.server import Health, Identity, LogTie

PLACEMENT, WARNINGS, LIBRARIES = "server.placement", "server.warnings", "server.libraries"
PROCESS, TIE = "server", "server.tie"
_REPORTED_APART = (RUN, "warnings", "libraries")


def check_health(scope: Scope) -> Iterator[Outcome]:
    if health := scope.read(HEALTH, Health):
        ending = worst([scope.once(_judged).get(RUN)])
        yield (
            ending.about("when it was stopped").named(HEALTH)
            if ending
            else passed(HEALTH, f"healthy after {health.seconds:.1f} s")
        )


def check_server_placement(scope: Scope) -> Iterator[Outcome]:
    if (target := target_of(scope)) and target.placement != "from log":
        if scope.read(identity.NAME, Identity):
            why = "placement is unknown without the server's log: give --log, or --no-placement"
            yield (
                unavailable(PLACEMENT, "not checked, as was asked")
                if target.placement == "off"
                else undecided(PLACEMENT, why)
            )
    elif (process := process_of(scope, PROCESS)) and (doubt := _why_not_its_log(scope, process)):
        yield undecided(PLACEMENT, doubt)
    elif found := scope.once(_judged):
        against = worst(each for name, each in found.items() if name not in _REPORTED_APART)
        details = (found[name].check.detail for name in ("placement", "extra_models") if name in found)
        yield against.named(PLACEMENT) if against else passed(PLACEMENT, "; ".join(details))


def check_server_warnings(scope: Scope) -> Iterator[Outcome]:
    if found := scope.once(_judged).get("warnings"):
        yield found.named(WARNINGS)


def check_server_libraries(scope: Scope) -> Iterator[Outcome]:
    """Someone else's server is examined whether or not there is a log."""
    if not scope.checks_a_server and (found := scope.once(_judged).get("libraries")):
        yield found.named(LIBRARIES)
    elif scope.record.build and (seen := scope.read(LIBRARIES, LoadedFiles)):
        yield judge_libraries(seen.loaded, scope.record.build.files, "cpu").named(LIBRARIES)


def _judged(scope: Scope) -> dict[str, Outcome]:
    if (process := counting_process(scope)) is None:
        return {}
    wanted = Wanted.by(scope.recipe, "server", scope.record)
    if target := target_of(scope):
        # `server.extra_models` shows that it has the named files, which it may have at other paths.
        return judge_process(process, wanted._replace(expect=target.expect, backend=target.backend, extras=()))
    return judge_process(process, wanted._replace(vouched_splits=vouched_splits(scope, check_operations(scope))))


def counting_process(evidence: Evidence) -> Process | None:
    """Return the server's process, or None if there is no log that counts."""
    process = process_of(evidence, PROCESS)
    return process if process and not _why_not_its_log(evidence, process) else None


def server_offload(evidence: Evidence) -> Offload | None:
    return offload_of(process) if (process := counting_process(evidence)) else None


def _why_not_its_log(evidence: Evidence, process: Process) -> str | None:
    """Return why the log that the user gave may be another server's. The harness's own servers need no proof."""
    if evidence.record.kind != "check-server":
        return None
    load = process.log.load
    if not load.is_real:
        return f"{LOG} shows no model being loaded: give the whole log of a server that was started with -lv 4"
    if load.path != process.observation.model_path:
        return f"{LOG} shows the loading of {load.path or 'no named model'}, so it is not this server's log"
    if (tie := evidence.read(TIE, LogTie)) is None:
        return f"nothing ties {LOG} to this server"
    return why_untied(process.log, tie) or why_impossible(offload_of(process), tie.listener)
