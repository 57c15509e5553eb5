"""What every attempt that runs a model starts with: the model, the build, and the short run that proves both."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness.builds.binaries import Binaries, lacks_backend
from harness.builds.cached_build import built
from harness.checks.canary import canary_recipe, judge_canary
from harness.checks.outcome import Outcome, passed
from harness.errors import StageError
from harness.models.convert import needs_quantizing
from harness.models.gguf_file import Model, enforce, open_model
from harness.programs.clean_environment import SYSTEM_CONFIG, sandbox
from harness.programs.flags.ineffective import find_limits, warn_about_ineffective_settings, without_a_server
from harness.programs.flags.renamed import update_renamed_flags
from harness.programs.flags.to_settings import flags_to_settings, warn_about_overridden_settings
from harness.programs.llama_cli import ask_flags
from harness.programs.llama_server import free_port
from harness.programs.user_scripts import check_commands
from harness.records.recorder import Attempt
from harness.redaction import hide_settings
from harness.schema.bench_settings import BenchSettings
from harness.schema.build import BENCH, CLI, PERPLEXITY, QUANTIZE, SERVER
from harness.schema.recipe import CANARY, Recipe
from harness.schema.run_settings import RunSettings
from harness.steps.operations import hear_witnesses, programs_for
from harness.steps.prepare_model import ModelPreparer, PreparedModel
from harness.steps.run_model import Rig, has_experts, run_trial
from harness.subjects.archive import is_pack, unpacked
from harness.subjects.folder import adopt
from harness.system import environment, files, locks


@dataclass(frozen=True)
class Ready:
    workshop: ModelPreparer
    unquantized: PreparedModel
    prepared: PreparedModel
    rig: Rig

    @property
    def model(self) -> Model:
        return self.prepared.model


def get_ready(attempt: Attempt, bin_dir: Path | None, held: ExitStack, programs: Sequence[str] = ()) -> Ready:
    """`held` keeps the build and the model in the cache."""
    recipe = attempt.recipe
    _note_subject(attempt, bin_dir)
    # The model comes first: a bad file should not cost a build.
    workshop = ModelPreparer(recipe, attempt.folder, attempt, held)
    unquantized = _noted(attempt, workshop.begin(remember=attempt.record.cell is None))
    for kind in recipe.bench.quants if recipe.bench else ():
        needs_quantizing(unquantized.model, kind)
    if recipe.server and attempt.record.kind == "verify":
        check_commands(recipe.server, unquantized.beside)
        free_port(recipe.server)
    _note_hidden_inputs(attempt)
    binaries = held.enter_context(binaries_for(attempt, bin_dir, [*unquantized.programs, *programs]))
    prepared = _noted(attempt, workshop.finish(unquantized, binaries))
    box = held.enter_context(sandbox(recipe.backend, recipe.run.env))
    flags = ask_flags(binaries.program(CLI), box, attempt.folder / "help.log", recipe.run.timeout)
    ready = Ready(
        workshop,
        prepared if unquantized.hashing else unquantized,
        prepared,
        Rig(binaries, flags, box, attempt.folder, recipe.run.timeout),
    )
    for notice in (
        *update_renamed_flags(recipe.run.args, flags).notices,
        *warn_about_overridden_settings(recipe.run, "run", recipe.run.args, flags),
        *(warn_about_overridden_settings(recipe.run, "server", recipe.server.args, flags) if recipe.server else ()),
        *(() if recipe.server or recipe.bench or programs else without_a_server(recipe.run)),
        *warnings_for(flags_to_settings(recipe.run, flags), ready),
    ):
        attempt.notice(notice)
    attempt.add(workshop.compare_tokenizer(prepared, binaries, box))
    return ready


def warnings_for(run: RunSettings, ready: Ready) -> Iterator[str]:
    build = ready.rig.binaries.build
    libraries = [Path(build.bin_dir, name) for name in build.files if name.startswith("libggml-cpu") or name == CLI]
    return warn_about_ineffective_settings(
        run, find_limits(run, libraries, ready.model.identity.bytes, has_experts(ready.model))
    )


def prove(attempt: Attempt, recipe: Recipe, ready: Ready) -> None:
    """The short run, the canary and the witnesses, up to the first failure."""
    if attempt.has_failed:
        return
    with locks.share_host(attempt):
        with attempt.step(f"Running {ready.model.identity.filename}"):
            run, judgement = run_trial("run", recipe, ready.model, ready.rig)
        attempt.note(run=run, offload=judgement.offload)
        attempt.add(judgement.outcomes)
        if recipe.model.path != CANARY and not attempt.has_failed:
            with attempt.step("Running the canary"):
                attempt.add([_run_canary(recipe, ready.rig)])
        if not attempt.has_failed:
            attempt.add(hear_witnesses(recipe, ready.model, judgement.offload, ready.rig, attempt))
            ready.model.check_unchanged()


def _run_canary(recipe: Recipe, rig: Rig) -> Outcome:
    own = canary_recipe(recipe)
    env = {name: value for name, value in rig.box.env.items() if name in own.run.env or name not in recipe.run.env}
    return judge_canary(run_trial(CANARY, own, open_model(CANARY), replace(rig, box=replace(rig.box, env=env)))[1])


def programs_to_measure(bench: BenchSettings | None) -> list[str]:
    return [SERVER if bench.server else BENCH, *((QUANTIZE, PERPLEXITY) if bench.quants else ())] if bench else []


@contextmanager
def binaries_for(attempt: Attempt, bin_dir: Path | None, more: Sequence[str]) -> Iterator[Binaries]:
    recipe, will_run = attempt.recipe, attempt.record.kind != "build"
    _note_subject(attempt, bin_dir)
    if bin_dir and is_pack(bin_dir):
        with unpacked(bin_dir, attempt) as binaries:
            attempt.note(source=binaries.source, build=binaries.build)
            attempt.add([passed("build", f"the pack's {len(binaries.build.files)} files have their build's hashes")])
            yield binaries
        return
    if bin_dir:
        binaries = adopt(bin_dir, recipe.backend, attempt)
        attempt.notice("The binaries were built elsewhere: the pin and the build settings do not apply.")
        attempt.note(build=binaries.build)
        # A run that expects an offload shows this by itself, with its log as evidence.
        if lacks_backend(binaries.build) and (not will_run or recipe.expected_offload == "none"):
            hint = "Use the recipe of the backend that they were built for."
            raise StageError("device", "build", f"these binaries have no {recipe.backend} backend", hint)
        attempt.add([passed("build", f"hashed {len(binaries.build.files)} files that were built elsewhere")])
        yield binaries
        return
    programs = [*programs_for(recipe), *more, *programs_to_measure(recipe.bench), *([SERVER] if recipe.server else ())]
    with built(recipe, programs, attempt.folder, attempt, will_run=will_run) as binaries:
        attempt.note(source=binaries.source, build=binaries.build)
        attempt.add([passed("build", "reused: its files have their hashes" if binaries.build.reused else "built")])
        yield binaries


def _note_subject(attempt: Attempt, bin_dir: Path | None) -> None:
    attempt.note(subject="source" if bin_dir is None else "archive" if is_pack(bin_dir) else "folder")
    attempt.checkpoint()


def _note_hidden_inputs(attempt: Attempt) -> None:
    if removed := environment.hidden_inputs(attempt.recipe.run.env):
        attempt.notice(f"Removed from the environment: {', '.join(removed)}. To use a variable, put it in run.env.")
    if SYSTEM_CONFIG.is_file():
        files.write_text(attempt.folder / "system-config.ini", hide_settings(files.read_fact(SYSTEM_CONFIG)))
        attempt.notice(f"llama.cpp reads {SYSTEM_CONFIG}, which cannot be kept out. A copy is beside the record.")


def _noted(attempt: Attempt, prepared: PreparedModel) -> PreparedModel:
    if not prepared.hashing:
        attempt.note(model=prepared.model.identity)
    if not prepared.quantize:
        enforce(attempt.recipe.model, prepared.model.identity)
    return prepared
