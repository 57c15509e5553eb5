"""`server.placement` and `server.libraries`: where a server's weights are, and which code it runs."""

from collections.abc import Iterator

from harness.checks.driver import judge_driver
from harness.checks.evidence import Evidence, Process, process_of, recipe_of, target_of
from harness.checks.libraries import judge_libraries
from harness.checks.operations import judge_traced_operations
from harness.checks.outcome import Outcome, as_required, unavailable, undecided
from harness.checks.placement.check import check_placement, expectations_of, offload_of
from harness.checks.server import identity
from harness.checks.server.log_tie import why_impossible, why_untied
from harness.checks.server.requests import LOG
from harness.schema.log_tie import LogTie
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
    witnesses = (driver, judge_traced_operations(process, expect)) if outcome.check.status == "pass" else ()
    yield next((each for each in witnesses if each and each.failure), outcome).named(NAME)


def server_offload(evidence: Evidence) -> Offload | None:
    """Return the placement in the server's log, or None if there is no log that counts."""
    process = process_of(evidence, PROCESS)
    return offload_of(process) if process and not _why_not_its_log(evidence, process) else None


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
    if (process := process_of(evidence, PROCESS)) and (build := evidence.record.build):
        yield judge_libraries(process.observation.loaded, build.files, offload_of(process).backend).named(LIBRARIES)
