"""The main job: model, source, build, run, verdict."""

from contextlib import ExitStack
from pathlib import Path

from harness.commands.pipeline import binaries_for, get_ready, prove
from harness.recipe.server_inputs import ServerInputs
from harness.records.recorder import Attempt
from harness.schema.build import QUANTIZE, TOKENIZE
from harness.schema.recipe import CANARY
from harness.system import locks


def build_only(attempt: Attempt, bin_dir: Path | None) -> None:
    model = attempt.recipe.model
    # The model is not looked at, so whatever it may need is built.
    may_be_weights = model.original or not (model.path == CANARY or str(model.path).lower().endswith(".gguf"))
    programs = [*([QUANTIZE] if model.quantize else ()), *([TOKENIZE] if may_be_weights else ())]
    with binaries_for(attempt, bin_dir, programs):
        pass


def verify(attempt: Attempt, bin_dir: Path | None, inputs: ServerInputs, keep_serving: bool = False) -> None:
    """An attempt of the kind `bench` leaves out the server's checks."""
    recipe = attempt.recipe
    with ExitStack() as held:
        ready = get_ready(attempt, bin_dir, held)
        prove(attempt, recipe, ready)
        if recipe.bench and not attempt.has_failed:
            from harness.commands.bench import bench  # imports httpx

            bench(attempt, ready)
        # After a wrong reply, the server's template check may show the cause.
        sound = all(each.check.name == "reply" for each in attempt.outcomes if each.failure)
        if recipe.server and attempt.record.kind == "verify" and sound:
            from harness.steps.server.own import check_own_server

            with locks.share_host(attempt):
                check_own_server(attempt, ready.prepared, inputs, ready.rig, keep_serving)
