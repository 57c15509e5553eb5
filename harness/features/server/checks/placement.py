"""`server.placement` and `server.libraries`: where a server's weights are, and which code it runs."""

from collections.abc import Iterator

from harness.checks.driver import judge_driver
from harness.checks.evidence import Evidence, Process, process_of, recipe_of, target_of, workload_of
from harness.checks.extra_models import judge_extras
from harness.checks.libraries import judge_libraries, judge_own_libraries
from harness.checks.operations import judge_traced_operations
from harness.checks.outcome import Outcome, as_required, passed, unavailable, undecided
from harness.checks.placement.check import check_placement, expectations_of, offload_of
from harness.checks.requests import LOG
from harness.checks.warnings import OF_SERVER, judge_warnings
from harness.features.server.checks import identity
from harness.features.server.checks.log_tie import why_impossible, why_untied
from harness.schema.log_tie import LogTie
from harness.schema.observation import LoadedFiles
from harness.schema.offload import Offload
from harness.schema.server_observations import Identity

NAME, LIBRARIES = "server.placement", "server.libraries"
PROCESS, TIE = "server", "server.tie"


def check_server_placement(evidence: Evidence) -> Iterator[Outcome]:
    target, recipe = target_of(evidence), recipe_of(evidence)
    if target and target.placement != "from log":
        if evidence.read(identity.NAME, Identity):
            why = "placement is unknown without the server's log: give --log, or --no-placement"
            yield unavailable(NAME, "not checked, as was asked") if target.placement == "off" else undecided(NAME, why)
        return
    if (process := process_of(evidence, PROCESS)) is None:
        return
    if doubt := _why_not_its_log(evidence, process):
        yield undecided(NAME, doubt)
        return
    expect, backend = (target.expect, target.backend) if target else (expectations_of(recipe), recipe.backend)
    offload, outcome = check_placement(process, expect, backend)
    driver = as_required(judge_driver(process.observation.driver, offload), recipe.witnesses.driver, "device")
    # `server.extra_models` shows that someone else's server has the named files, which it may have at other paths.
    extras = judge_extras(process, () if target else evidence.record.extra_models, expect, backend)
    others = (driver, judge_traced_operations(process, expect), extras) if outcome.check.status == "pass" else ()
    against = (each for each in others if each and (each.failure or each.check.status == "inconclusive"))
    if extras and others:
        outcome = passed(NAME, f"{outcome.check.detail}; {extras.check.detail}")
    yield next(against, outcome).named(NAME)


def check_server_warnings(evidence: Evidence) -> Iterator[Outcome]:
    if (process := counting_process(evidence)) and (
        found := judge_warnings(process.log, workload_of(evidence).uses_template)
    ):
        yield found.named(OF_SERVER)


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


def check_server_libraries(evidence: Evidence) -> Iterator[Outcome]:
    record = evidence.record
    if record.kind == "check-server":
        if record.build and (seen := evidence.read(LIBRARIES, LoadedFiles)):
            yield judge_libraries(seen.loaded, record.build.files, "cpu").named(LIBRARIES)
    elif record.build and (process := process_of(evidence, PROCESS)):
        yield judge_own_libraries(process.observation.loaded, record, offload_of(process).backend).named(LIBRARIES)
