"""Run a model once, with llama-cli or what takes its place, and store what was observed."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.backends import BACKENDS
from harness.checks.evidence import process_from, process_of
from harness.checks.placement.check import offload_of
from harness.checks.process import RUN, missed_backend
from harness.features.run.checks.each_device import devices_in_use
from harness.observers.tracer import tracing
from harness.parsers.cpu_features import read_cpu_features
from harness.processes.context import Context, Parts, Step
from harness.processes.runner import about_model, about_trace
from harness.programs import llama_cli
from harness.recipe.system_config import check_system_config
from harness.schema.build import SERVER
from harness.schema.observation import Observation
from harness.schema.recipe import CANARY, CANARY_REPLY
from harness.schema.record import Run
from harness.system import environment, files, host
from harness.workloads import chat
from harness.workloads.base import Answer, Examined

# A block keeps its other matrices, and so its device keeps some weights.
_MOVABLE = re.compile(r"\.(ffn_(gate|up|down)|attn_[qkv])\.")


def _run(context: Context) -> Parts:
    settings, config = context.recipe.run, check_system_config(context.recipe)
    inputs = _hash_named_files([*settings.args, *settings.env.values(), *map(str, config.files if config else ())])
    with context.progress.step(f"Running {context.model.identity.filename}"):
        argv = run_cli(context, RUN)
        if overrides := _overrides_for_idle_devices(context):
            remove_files(context, RUN)
            run = settings.model_copy(update={"args": (*settings.args, "--override-tensor", overrides)})
            argv = run_cli(context.changed(recipe=context.recipe.model_copy(update={"run": run})), RUN)
    yield Run(
        argv=argv,
        env=environment.for_record(context.box.env, settings.env),
        removed_env=tuple(environment.hidden_inputs(settings.env)),
        inputs=inputs,
        cpu_features=context.folder.parse(f"{RUN}.log", read_cpu_features),
        # These four are filled in from the evidence.
        tokens=0,
        reply="",
        thinking="",
        timings={},
    )


RUN_MODEL = Step((RUN,), _run)


def _overrides_for_idle_devices(context: Context) -> str:
    """The canary has five layers. Return the overrides that give one of its matrices to each device without any."""
    recipe, process = context.recipe, process_of(context.folder, RUN)
    if recipe.model.path != CANARY or not process or process.observation.status != 0:
        return ""
    offload = offload_of(process)
    if (offload.placement, offload.backend, process.observation.reply) != ("full", recipe.backend, CANARY_REPLY):
        return ""  # a failure must stay in the evidence
    idle = [name for name in devices_in_use(process, recipe) if name not in {each.name for each in offload.devices}]
    matrices = filter(_MOVABLE.search, context.model.tensor_names)
    return ",".join(f"{re.escape(matrix)}={device}" for matrix, device in zip(matrices, idle, strict=False))


def remove_files(context: Context, name: str) -> None:
    """Remove the files of the process NAME before it runs again. Logs are appended to."""
    for path in context.folder.root.glob(f"{name}.*"):
        path.unlink()


def run_cli(context: Context, name: str, trace: bool = True) -> tuple[str, ...]:
    """Write NAME.log, NAME.observed.json and, with `trace`, NAME.trace.jsonl. Return the command line."""
    recipe, log, memory = context.recipe, context.folder.path(f"{name}.log"), host.usable_memory()
    said, traced = _answer_with_tracer(context, name, log) if trace else (answer(context, log), {})
    examined = said.session.seen or Examined()
    seen = Observation(
        program=context.program,
        answers=said.answers,
        status=said.session.status,
        request_error=said.reply.refusal,
        stopped_because=said.session.stopped_because,
        reply=said.reply.text,
        thinking=said.reply.thinking,
        loaded=examined.loaded,
        driver=examined.driver,
        memory_bytes=memory,
        **about_model(context.model, context.log_format, context.extras),
        **traced,
    )
    process = process_from(context.folder, name, seen)
    if seen.status == 0 and missed_backend(recipe, offload_of(process)):
        seen = _with_devices(seen, context)
    if name == RUN and (seen.loaded or process.log.failure):
        seen = seen.model_copy(update={"load_errors": _load_errors(seen.loaded or {}, context)})
    context.folder.write(name, seen)
    return said.argv


def answer(context: Context, log: Path) -> Answer:
    command, recipe = context.binaries.command(context.program), context.recipe_to_start(context.flags)
    if context.program == SERVER:
        from harness.workloads import served  # imports httpx

        return served.answer(command, recipe, context.model.path, context.flags, context.box, log, context.workload)
    return chat.answer(command, recipe, context.model.path, context.flags, context.box, log)


def _answer_with_tracer(context: Context, name: str, log: Path) -> tuple[Answer, dict[str, Any]]:
    program = context.flags.program  # the flags are asked for before the tracer is in the environment
    with tracing(name, context.box.launcher.why_no_preload) as tracer:
        said = answer(context.with_env(tracer.environment(context.box.env)), log)
        if said.session.status and tracer.library and not tracer.was_loaded and _mentions(log, tracer.library.name):
            # The program has another C library than the tracer, and its loader gave up before anything ran.
            context.progress.notice(f"{program} does not start with the tracer preloaded, so it runs without.")
            log.unlink()
            return answer(context, log), {"why_untraced": f"{program} does not start with the tracer preloaded"}
        return said, about_trace(tracer, context.model, context.folder.root)


def _mentions(log: Path, name: str) -> bool:
    with log.open("rb") as file:
        return name.encode() in file.read(1 << 16)


def _hash_named_files(values: Iterable[str]) -> dict[str, str]:
    """Hash adapters, draft models and the like. llama.cpp takes them as `FILE:SCALE,FILE`."""
    words = {word for value in values for word in (value, *re.split("[,:]", value)) if word.startswith("/")}
    return {
        word: files.sha256(Path(word)) for word in sorted(words) if os.access(word, os.R_OK) and Path(word).is_file()
    }


def _with_devices(seen: Observation, context: Context) -> Observation:
    """Add the devices that llama.cpp lists, which tell a missing device from an unused one."""
    command, box, log = context.binaries.command(context.binaries.main), context.box, context.folder.path("devices.log")
    listed, skipped = llama_cli.list_devices(command, box, log, {}), None
    if not listed and (variable := BACKENDS[context.recipe.backend].names_software_device):
        # No device and a software device alone both log "No devices found". Naming one tells them apart.
        skipped = llama_cli.list_devices(command, box, log, {variable: "0"})
    return seen.model_copy(update={"listed_devices": listed, "skipped_devices": skipped or {}})


def _load_errors(loaded: Mapping[str, str], context: Context) -> dict[str, str]:
    """Ask why each library of the backend is not in the process. llama.cpp skips one that fails, without a word."""
    binaries, has_cpu = context.binaries, any(Path(path).name.startswith("libggml-cpu") for path in loaded)
    wanted = (f"libggml-{context.recipe.backend}", *(() if has_cpu else ("libggml-cpu",)))
    files = sorted(binaries.build.files.items(), reverse=True)  # a library's shortest name stays
    absent = {digest: name for name, digest in files if name.startswith(wanted) and digest not in loaded.values()}
    command, log = binaries.command(binaries.main), context.folder.path("backends.log")
    errors = {
        name: llama_cli.why_not_loaded(command, binaries.path(name), context.box, log) for name in absent.values()
    }
    return {name: error for name, error in sorted(errors.items()) if error}
