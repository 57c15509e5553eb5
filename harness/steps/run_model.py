"""Run a model once with llama-cli, and store what was observed."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.backends import BACKENDS
from harness.checks.evidence import process_from
from harness.checks.placement.check import offload_of
from harness.checks.process import RUN
from harness.observers.tracer import tracing
from harness.programs import llama_cli
from harness.recipe.system_config import check_system_config
from harness.schema.build import CLI
from harness.schema.observation import Observation
from harness.schema.record import Run
from harness.steps.base import Context, Parts, Step
from harness.steps.observe import about_model, about_trace
from harness.system import environment, files, host
from harness.workloads import chat


def _run(context: Context) -> Parts:
    settings, config = context.recipe.run, check_system_config(context.recipe)
    inputs = _hash_named_files([*settings.args, *settings.env.values(), *map(str, config.files if config else ())])
    with context.progress.step(f"Running {context.model.identity.filename}"):
        argv = run_cli(context, RUN)
    yield Run(
        argv=argv,
        env=environment.for_record(context.box.env, settings.env),
        removed_env=tuple(environment.hidden_inputs(settings.env)),
        inputs=inputs,
        # These four are filled in from the evidence.
        tokens=0,
        reply="",
        thinking="",
        timings={},
    )


RUN_MODEL = Step((RUN,), _run)


def run_cli(context: Context, name: str, trace: bool = True) -> tuple[str, ...]:
    """Write NAME.log, NAME.observed.json and, with `trace`, NAME.trace.jsonl. Return the command line."""
    recipe, log, memory = context.recipe, context.folder.path(f"{name}.log"), host.usable_memory()
    answer, traced = _answer_with_tracer(context, name, log) if trace else (_answer(context, log), {})
    examined = answer.session.seen or chat.Examined()
    seen = Observation(
        status=answer.session.status,
        stopped_because=answer.session.stopped_because,
        reply=answer.reply.text,
        thinking=answer.reply.thinking,
        loaded=examined.loaded,
        driver=examined.driver,
        memory_bytes=memory,
        **about_model(context.model, context.log_format),
        **traced,
    )
    process = process_from(context.folder, name, seen)
    if seen.status == 0 and recipe.expected_offload != "none" and offload_of(process).placement == "none":
        seen = _with_devices(seen, context)
    context.folder.write(name, seen)
    return answer.argv


def _answer(context: Context, log: Path) -> chat.Answer:
    return chat.answer(
        context.binaries.program(CLI), context.recipe, context.model.path, context.flags, context.box, log
    )


def _answer_with_tracer(context: Context, name: str, log: Path) -> tuple[chat.Answer, dict[str, Any]]:
    context.flags_of(CLI)  # asked before the tracer is in the environment
    with tracing(name) as tracer:
        answer = _answer(context.with_env(tracer.environment(context.box.env)), log)
        if answer.session.status and tracer.library and not tracer.was_loaded and _mentions(log, tracer.library.name):
            # The program has another C library than the tracer, and its loader gave up before anything ran.
            context.progress.notice(f"{CLI} does not start with the tracer preloaded, so it runs without.")
            log.unlink()
            return _answer(context, log), {"why_untraced": f"{CLI} does not start with the tracer preloaded"}
        return answer, about_trace(tracer, context.model, context.folder.root)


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
    program, box, log = context.binaries.program(CLI), context.box, context.folder.path("devices.log")
    listed, skipped = llama_cli.list_devices(program, box, log, {}), None
    if not listed and (variable := BACKENDS[context.recipe.backend].names_software_device):
        # No device and a software device alone both log "No devices found". Naming one tells them apart.
        skipped = llama_cli.list_devices(program, box, log, {variable: "0"})
    return seen.model_copy(update={"listed_devices": listed, "skipped_devices": skipped or {}})
