"""Start the build's llama-server with the recipe's settings, check it, and stop it or leave it up."""

import json

from harness.checks.libraries import judge_libraries
from harness.checks.outcome import Outcome, failed, verdict_of
from harness.checks.placement.from_log import judge_placement
from harness.checks.process import judge_where
from harness.checks.server import identity
from harness.models.gguf_file import Model
from harness.observers.libraries import loaded_files
from harness.programs.flags.renamed import update_renamed_flags
from harness.recipe.server_inputs import ServerInputs
from harness.records.recorder import Attempt
from harness.schema.build import SERVER
from harness.schema.server import Server
from harness.schema.server_settings import is_loopback
from harness.steps.prepare_model import PreparedModel
from harness.steps.run_model import Rig, tensor_table
from harness.steps.server.requests import HEALTH, PLACEMENT, Checks, run_steps
from harness.steps.server.start import LiveServer, live_server
from harness.system import files


def check_own_server(attempt: Attempt, prepared: PreparedModel, inputs: ServerInputs, rig: Rig, keep: bool) -> None:
    recipe, model = attempt.recipe, prepared.model
    assert recipe.server
    if not (is_loopback(recipe.server.host) or inputs.api_key):
        attempt.notice(f"The server listens on {recipe.server.host} without an API key: set server.api_key_env.")
    for notice in update_renamed_flags(recipe.server.args, rig.flags_of(SERVER)).notices:
        attempt.notice(notice)
    commit = rig.binaries.source.commit if rig.binaries.source else None
    if recipe.server.client and "--metrics" not in recipe.server.args:
        # Nothing else tells a request that was answered from one that was refused.
        counting = recipe.server.model_copy(update={"args": (*recipe.server.args, "--metrics")})
        recipe = recipe.model_copy(update={"server": counting})
    with live_server(recipe, model, rig, rig.folder / "server.log", inputs.api_key) as live:
        attempt.note(server=Server(url=live.endpoint.url, argv=live.argv))
        checks = Checks(attempt, live.endpoint, inputs, model, prepared.original, prepared.beside)

        def health() -> Outcome:
            with attempt.step(f"Starting {SERVER} at {live.endpoint.url}"):
                return live.healthy()

        def is_the_file(path: str) -> bool:
            return path == str(model.path) and model.is_unchanged()

        steps = (
            (HEALTH, health),
            (identity.NAME, lambda: checks.identity(commit, is_the_file)),
            (identity.ADAPTERS, checks.adapters),
            (PLACEMENT, lambda: _placement(attempt, live, model)),
            ("server.libraries", lambda: _libraries(attempt, live, rig)),
            *checks.answers(),
            (HEALTH, live.still_runs),
        )
        run_steps(attempt, steps, live.explain)
        if not attempt.has_failed:
            model.check_unchanged()
        if keep and verdict_of(attempt.outcomes) == "pass":
            live.running.keep = True
            attempt.note_server(pid=live.running.child.pid)


def _placement(attempt: Attempt, live: LiveServer, model: Model) -> Outcome:
    facts = live.facts_of_the_load()
    offload = judge_placement(facts, tensor_table(model))
    attempt.note_server(offload=offload)
    if facts.load.foreign_tensors:
        summary, hint = f"{SERVER} took tensors from a file that was not hashed", "Check run.env and server.args."
        return failed(PLACEMENT, "model-file", summary, hint, [facts.load.foreign_tensors.cite()])
    return judge_where(attempt.recipe, offload)


def _libraries(attempt: Attempt, live: LiveServer, rig: Rig) -> Outcome:
    loaded = loaded_files(live.running.child.pid, live.env)
    files.write_text(rig.folder / "server.loaded.json", json.dumps(loaded, indent=1))
    assert attempt.record.server
    return judge_libraries(loaded, rig.binaries.build.files, attempt.record.server.offload.backend)
