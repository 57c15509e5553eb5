"""The `self-test` command: a recipe must pass on this host, and each control must fail."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.backends import BACKENDS
from harness.checks.evidence import RUN
from harness.commands.verify import verify
from harness.errors import VERDICT_EXITS, Exit
from harness.models.canary import write_damaged_canary
from harness.records.for_sharing import pack_runs
from harness.records.run_folder import StoredEvidence
from harness.schema.observation import Observation
from harness.schema.printed import SelfTest, Trial
from harness.schema.recipe import Recipe
from harness.schema.record import Record
from harness.schema.results import Verdict
from harness.schema.settings import ServerSettings
from harness.system import files
from harness.system.progress import Progress
from harness.verdicts import controls
from harness.verdicts.controls import CONTROLS, RECIPE


def self_test(recipe: Recipe, logs: Path, progress: Progress, *, keep_serving: bool = False) -> SelfTest:
    if keep_serving and recipe.server is None:
        recipe = recipe.model_copy(update={"server": ServerSettings()})

    def run(recipe: Recipe, trial: str, keep_serving: bool = False) -> Record:
        return verify(recipe, logs, progress, keep_serving=keep_serving, self_test=trial)

    record = run(recipe, RECIPE)
    evidence = StoredEvidence(logs / record.id, record)
    trials = (controls.judge_recipe(record), *_run_controls(recipe, evidence, run, progress))
    # A server that stayed up during the controls could leave them too little memory.
    if keep_serving and all(each.result in ("as expected", "does not apply") for each in trials):
        record = run(recipe, RECIPE, keep_serving=True)
        trials = (controls.judge_recipe(record), *trials[1:])
        if record.server and record.server.pid:
            progress.notice(f"Serving at {record.server.url}/v1. Stop it with: kill {record.server.pid}")
    results = {each.result for each in trials}
    verdict: Verdict = "fail" if "wrong" in results else "inconclusive" if "inconclusive" in results else "pass"
    archive = logs / f"{record.id.replace(f'-{RECIPE}-', '-')}.tar.gz"
    found = SelfTest(
        recipe=record.recipe.name if record.recipe else "",
        verdict=verdict,
        exit_code=record.exit_code if record.exit_code == Exit.PREREQUISITE else VERDICT_EXITS[verdict],
        trials=trials,
        witnesses=tuple(each for each in record.checks if each.status in ("confirmed", "contradicted", "unavailable")),
        distances=tuple(controls.distances(StoredEvidence(logs / record.id, record))),
    )
    folders = [logs / each.record for each in trials if each.record]
    pack_runs(archive, folders, {"self-test.json": found.model_dump_json(indent=2)})
    return found.model_copy(update={"archive": str(archive)})


def _run_controls(
    recipe: Recipe, evidence: StoredEvidence, run: Callable[[Recipe, str], Record], progress: Progress
) -> Iterator[Trial]:
    passed = evidence.record
    devices = tuple(each.name for each in passed.offload.devices)
    with tempfile.TemporaryDirectory(prefix="llama-harness-") as folder:
        write_damaged_canary(damaged := Path(folder, "damaged-canary.gguf"))
        for control in CONTROLS:
            if why := control.exemption(recipe):
                yield controls.skipped(control, "does not apply", why)
            elif passed.verdict != "pass":
                yield controls.skipped(control, "not run", "a failure proves nothing until the recipe passes")
            elif control.name == controls.HIDDEN and (name := _unknown_variable(recipe, evidence)):
                yield controls.skipped(control, "does not apply", f"this llama.cpp is older than {name}")
            else:
                progress.notice(f"Control: {control.name}")
                changed = controls.control_recipe(control, recipe, devices, str(damaged))
                yield controls.judge_control(control, run(changed, control.name))


def _unknown_variable(recipe: Recipe, evidence: StoredEvidence) -> str | None:
    """Return a variable of ggml's own that should hide the devices, and that the files which ran do not read."""
    seen, names = evidence.read(RUN, Observation), BACKENDS[recipe.backend].hiding
    ran = [Path(path) for path in (seen and seen.loaded) or ()]
    own = (name for name in names if name.startswith("GGML_"))
    return next((name for name in own if not any(files.holds(path, name.encode()) for path in ran)), None)
