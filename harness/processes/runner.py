"""Run a program on a model, to its end: with a prompt, or as a tool that takes its work from its arguments."""

import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.backends import BACKENDS
from harness.checks.evidence import RUN, Process, process_from
from harness.checks.placement.check import expectations_of, offload_of
from harness.checks.placement.no_device import missed_backend
from harness.observers.tracer import tracing
from harness.processes.context import Context
from harness.processes.observe import about_trace, examine, observation
from harness.programs import llama_cli, terminal
from harness.programs.command_lines import cli_arguments
from harness.schema.build import BINDING, SERVER
from harness.schema.observation import Observation
from harness.system import files, host

_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, 127)  # with 127 the tracer says that a function is gone


class Ran(NamedTuple):
    argv: tuple[str, ...]
    process: Process


def run(context: Context, name: str, trace: bool = True, retries: bool = True) -> Ran:
    """Have the model do its workload. Write NAME.log, NAME.observed.json and, with `trace`, NAME.trace.jsonl.

    Without `retries` a crash stands, as it must where nothing judges the trace.
    """
    folder, recipe = context.folder, context.recipe
    remove_files(context, name)
    argv, seen = _answer_with_tracer(context, name, retries) if trace else answer(context, name)
    ran = process_from(folder, name, seen)
    if seen.status == 0 and missed_backend(expectations_of(recipe), recipe.backend, offload_of(ran)):
        seen = _with_devices(seen, context)
    if name == RUN and (seen.loaded or ran.log.failure):
        seen = seen.model_copy(update={"load_errors": _load_errors(seen.loaded or {}, context)})
    folder.write(name, seen)
    return Ran(argv, ran._replace(observation=seen))


def run_tool(context: Context, program: str, args: Sequence[str], log: str, **options: Any) -> Observation:
    """Run llama-bench or llama-perplexity on the context's model. `options` are those of `Sandbox.run`."""
    memory, done = host.usable_memory(), context.run([*context.binaries.command(program), *args], log, **options)
    why = f"did not end within {context.recipe.run.timeout} s" if done.stopped else None
    ending: dict[str, Any] = {"status": None if why else done.status, "stopped_because": why, "memory_bytes": memory}
    return observation(context.model, context.flags_of(program).log_format, program=program, **ending)


def remove_files(context: Context, name: str) -> None:
    """Remove the files of the process NAME before it runs again. Logs are appended to."""
    for path in context.folder.root.glob(f"{name}.*"):
        path.unlink()


def answer(context: Context, name: str) -> tuple[tuple[str, ...], Observation]:
    """Start the program once, and ask it. Return its command line, and what was observed."""
    if context.program == SERVER:
        from harness.processes.server import ask_once  # imports httpx

        return ask_once(context, name)
    recipe, flags, box = context.recipe_to_start(context.flags), context.flags, context.box
    log, screen, transcript = (
        context.folder.path(f"{name}.{end}") for end in ("log", "terminal.txt", "transcript.txt")
    )
    argv = (*context.binaries.command(context.program), *cli_arguments(recipe, context.model.path, flags, transcript))
    seen: dict[str, Any] = {"program": context.program, "memory_bytes": host.usable_memory()}
    status, why = terminal.converse(
        argv, flags, box, log, screen, recipe.run.timeout, lambda live: seen.update(examine(live, box.env))
    )
    text = (transcript if transcript.exists() else screen).read_bytes().decode(errors="replace")
    if transcript.exists():
        said = terminal.from_transcript(text, recipe.run.prompt)
    elif flags.has_chat_ui:
        said = terminal.from_chat_screen(text, recipe.run.prompt)
    else:
        said = terminal.from_bare_screen(text)
    seen |= {"status": status, "stopped_because": why, "reply": said.text, "thinking": said.thinking}
    return argv, observation(context.model, flags.log_format, context.extras, **seen)


def _answer_with_tracer(context: Context, name: str, retries: bool) -> tuple[tuple[str, ...], Observation]:
    """A program that does not start or crashes with the tracer preloaded runs once more without."""
    program, log = context.flags.program, context.folder.path(f"{name}.log")  # asks for the flags without the tracer
    with tracing(name, context.box.launcher.why_no_preload) as tracer:
        argv, seen = answer(context.with_env(tracer.environment(context.box.env)), name)
        # With another C library than the tracer's, the loader gives up before anything runs.
        is_refused = (
            seen.status and tracer.library and not tracer.was_loaded and files.holds(log, tracer.library.name.encode())
        )
        has_crashed = retries and tracer.was_loaded and seen.status in _CRASHES
        if not (is_refused or (has_crashed and not process_from(context.folder, name, seen).log.failure)):
            return argv, seen.model_copy(update=about_trace(tracer, context.model, context.folder.root))
    log.rename(context.folder.path(first := f"{name}-traced.log"))
    remove_files(context, name)
    argv, seen = answer(context, name)
    why = f"{program} {'crashed' if has_crashed else 'does not start'} with the tracer preloaded; see {first}"
    return argv, seen.model_copy(update={"why_untraced": why, "lacks_trace": has_crashed})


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
    # ggml's loader tries only these names, so a library that an earlier build left under its version is ignored.
    tried = re.compile(rf"libggml-({context.recipe.backend}{'' if has_cpu else '|cpu'})(-[\w.-]+)?\.so")
    absent = [
        name for name, digest in binaries.build.files.items() if tried.fullmatch(name) and digest not in loaded.values()
    ]
    command, log = binaries.command(binaries.main), context.folder.path("backends.log")
    tries = 1 if binaries.main == BINDING else 40
    errors = {name: llama_cli.why_not_loaded(command, binaries.path(name), context.box, log, tries) for name in absent}
    return {name: error for name, error in sorted(errors.items()) if error}
