"""What the commands that run a model share: get the model and the programs, then run steps and judge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from harness.builds.binaries import Binaries
from harness.features.arithmetic import steps as arithmetic
from harness.features.artifacts.base import Request, Subject
from harness.features.artifacts.choose import supply
from harness.features.artifacts.folder import is_app
from harness.features.originals.steps import examine_files, tokenizer_step
from harness.features.run import steps as run
from harness.features.run.prepare_model import ModelPreparer, PreparedModel
from harness.models.gguf_file import enforce
from harness.models.quantize import needs_quantizing
from harness.parsers.command_line import as_started
from harness.processes.context import Context, Parts, Step
from harness.processes.notices import about_flags
from harness.processes.workloads import choose_workload, programs_for
from harness.programs.clean_environment import sandbox
from harness.programs.ineffective import without_a_server
from harness.programs.llama_cli import ask_flags, ask_version
from harness.programs.llama_server import free_port
from harness.programs.user_scripts import check_commands
from harness.recipe.server_inputs import ServerInputs
from harness.recipe.system_config import check_system_config
from harness.records.fingerprint import with_build_of
from harness.records.settings import secrets_of
from harness.redaction import Secrets
from harness.schema.build import APP, BENCH, PERPLEXITY, QUANTIZE, SERVER, Artifact
from harness.schema.recipe import Recipe
from harness.schema.record import Kind
from harness.schema.settings import BenchSettings
from harness.system import environment, files, locks
from harness.system.progress import Progress
from harness.verdicts.judge import CHECKS
from harness.verdicts.recorder import Recorder


class Setup(NamedTuple):
    context: Context
    preparer: ModelPreparer
    prepared: PreparedModel
    unquantized: PreparedModel


def check_config_and_secrets(recipe: Recipe, api_key: str | None = None) -> Secrets:
    """Refuse a system config file that breaks the recipe's rules, and return all secrets that the run may see."""
    config, secrets = check_system_config(recipe), secrets_of(recipe, api_key)
    return secrets | config.secrets if config else secrets


def recorder_for(kind: Kind, recipe: Recipe, subject: Subject, logs: Path, progress: Progress, **more: Any) -> Recorder:
    return Recorder(kind, recipe, logs, progress, subject=subject.kind, artifact=subject.artifact, **more)


def model_steps(recipe: Recipe) -> tuple[Step, ...]:
    """Return the steps that show that a build runs a model correctly: the prompt, the canary and the witnesses."""
    return (*run.STEPS, *arithmetic.steps_for(recipe))


def server_steps(prepared: PreparedModel, inputs: ServerInputs, keep: Callable[[], bool] | None) -> list[Step]:
    from harness.features.server.own import check_own  # imports httpx
    from harness.features.server.parser import PARSER

    checks = tuple(rule.name for rule in CHECKS if rule.stage == "server")
    return [PARSER, Step(checks, partial(check_own, prepared=prepared, inputs=inputs, keep=keep))]


def programs_to_measure(bench: BenchSettings | None) -> list[str]:
    return [SERVER if bench.server else BENCH, *((QUANTIZE, PERPLEXITY) if bench.quants else ())] if bench else []


def run_steps(recorder: Recorder, context: Context, steps: Sequence[Step]) -> None:
    """Run each step that is needed, and judge whenever one has written evidence. A failure ends the run."""
    with locks.share_host(recorder.progress):
        for step in steps:
            if (judged := recorder.judge()).rules.keys() & step.checks and judged.wants(step.checks):
                record_parts(recorder, step.run(context), step.checks)
    if not recorder.judge().failure:
        for model in (context.model, *(each.model for each in context.extras)):
            model.check_unchanged()


def record_parts(recorder: Recorder, parts: Parts, checks: Sequence[str] = ()) -> None:
    with closing(parts):
        for part in parts:
            recorder.add(part)
            if not recorder.judge().wants(checks):
                return


def set_up(
    recorder: Recorder, recipe: Recipe, subject: Subject, held: ExitStack, programs: Sequence[str]
) -> Setup | None:
    """Get the model and the programs, which `held` keeps in the cache. Return None if a check has already failed."""
    folder, progress, recipe = recorder.folder, recorder.progress, as_started(recipe)
    # llama-cli would refuse the flags of a server's command line.
    through = SERVER if recipe.server and recipe.server.command else None
    # The model comes first: a bad file should not cost a build.
    preparer = ModelPreparer(recipe, folder.root, progress, held)
    unquantized = _recorded(recorder, recipe, preparer.begin(remember=recorder.record.cell is None))
    _check_before_building(recorder, recipe, unquantized)
    recorder.add(workload := choose_workload(recipe, unquantized.model, unquantized.extras))
    programs = [
        *unquantized.programs,
        *programs_for(workload),
        *(name for step in model_steps(recipe) for name in step.programs),
        *programs,
        *filter(None, [through]),
    ]
    binaries = install(recorder, subject, Request(recipe, programs, folder.root), held)
    if recorder.judge().failure:
        return None
    prepared = _recorded(recorder, recipe, preparer.finish(unquantized, binaries))
    record_weights(recorder, preparer, prepared)
    if recorder.judge().failure:
        return None
    box = held.enter_context(sandbox(recipe.backend, recipe.run.env, binaries.launcher, binaries.library_path))
    context = Context(recipe, folder, progress, binaries, box, prepared.model, workload, prepared.extras, through)
    for notice in (*about_flags(context), *(() if {SERVER, BENCH} & set(programs) else without_a_server(recipe.run))):
        progress.notice(notice)
    if artifact := recorder.record.artifact:
        recorder.add(_with_version(artifact, context))
    run_steps(recorder, context, [tokenizer_step(prepared.original)])
    setup = Setup(context, preparer, prepared, prepared if unquantized.hashing else unquantized)
    return None if recorder.judge().failure else setup


def _with_version(artifact: Artifact, context: Context) -> Artifact:
    binaries = context.binaries
    if binaries.has(APP) or (artifact.kind != "image" and is_app(binaries.path(APP))):  # the pass is for all of it
        ask_flags(
            APP,
            [str(binaries.path(APP)), "cli"],
            context.box,
            context.folder.path("llama-help.log"),
            context.recipe.run.timeout,
        )
    said = ask_version(binaries.command(binaries.main), context.box, context.folder.path("version.log"))
    return artifact.model_copy(
        update={"declared": artifact.declared.model_copy(update=said.model_dump(exclude_none=True))}
    )


def record_weights(recorder: Recorder, preparer: ModelPreparer, prepared: PreparedModel) -> None:
    recorder.add(*(each.recorded for each in prepared.extras))
    examine_files(recorder.folder, preparer, prepared, recorder.judge().rules)


def install(recorder: Recorder, subject: Subject, request: Request, held: ExitStack) -> Binaries:
    binaries, built_by, artifact = held.enter_context(supply(subject, request, recorder.progress))
    recorder.add(binaries.source, binaries.build, artifact)
    if built_by and built_by.recipe:  # the record must say how the binaries that ran were built
        own, source = recorder.record.fingerprint, request.recipe.source
        patched = source.model_copy(update={"patches": built_by.recipe.source.patches})
        recipe = request.recipe.model_copy(update={"build": built_by.recipe.build, "source": patched})
        recorder.add(recipe, own and with_build_of(own, built_by.fingerprint))
    return binaries


def _check_before_building(recorder: Recorder, recipe: Recipe, prepared: PreparedModel) -> None:
    for kind in recipe.bench.quants if recipe.bench else ():
        needs_quantizing(prepared.model, kind)
    if recipe.server and recorder.record.kind == "verify":
        check_commands(recipe.server, prepared.beside)
        free_port(recipe.server)
    for notice in _hidden_inputs(recorder, recipe):
        recorder.progress.notice(notice)


def _hidden_inputs(recorder: Recorder, recipe: Recipe) -> Iterator[str]:
    if removed := environment.hidden_inputs(recipe.run.env):
        yield f"Removed from the environment: {', '.join(removed)}. To use a variable, put it in run.env."
    if config := check_system_config(recipe):
        files.write_text(recorder.folder.path("system-config.ini"), config.text)
        yield f"llama.cpp reads {config.path}, which cannot be kept out. A copy is beside the record."


def _recorded(recorder: Recorder, recipe: Recipe, prepared: PreparedModel) -> PreparedModel:
    if not prepared.hashing:
        recorder.add(prepared.model.identity)
    if not prepared.quantize:
        enforce(recipe.model, prepared.model.identity)
    return prepared
