"""The witnesses that need runs of their own: operations, arithmetic and llama.cpp's tests of its kernels."""

from collections.abc import Iterator
from itertools import product

from harness.checks import backend_ops, operations
from harness.checks.outcome import Outcome, as_required, unavailable
from harness.checks.process import judge_crash
from harness.models.gguf_file import Model
from harness.parsers.llama_log import read_facts
from harness.parsers.scheduler_dump import last_graph
from harness.programs import llama_cli
from harness.schema.build import BACKEND_OPS, CLI, RESULTS
from harness.schema.offload import Offload
from harness.schema.recipe import Recipe
from harness.steps.run_model import Rig
from harness.system import logfile, process
from harness.system.progress import Progress


def programs_for(recipe: Recipe) -> list[str]:
    """What the witnesses need beside llama-cli."""
    wanted = {
        RESULTS: recipe.witnesses.arithmetic != "off" and recipe.expected_offload != "none",
        BACKEND_OPS: bool(recipe.witnesses.backend_ops),
    }
    return [name for name, needed in wanted.items() if needed]


def hear_witnesses(recipe: Recipe, model: Model, offload: Offload, rig: Rig, progress: Progress) -> Iterator[Outcome]:
    settings = recipe.witnesses
    if settings.operations != "off":
        with progress.step("Tracing the operations"):
            yield as_required(_operations(recipe, model, rig), settings.operations, "placement")
    if settings.arithmetic != "off":
        with progress.step("Comparing the logits with the CPU's"):
            yield as_required(_arithmetic(recipe, model, offload, rig), settings.arithmetic, "output")
    # One run for each operation: upstream is content if any one of a list was tested.
    for device, name in product([device.name for device in offload.devices] or ["CPU"], settings.backend_ops):
        with progress.step(f"Running {BACKEND_OPS} for {name} on {device}"):
            yield as_required(_backend_ops(recipe, device, name.upper(), rig), "required", "output")


def _operations(recipe: Recipe, model: Model, rig: Rig) -> Outcome:
    # A run of its own, and a short one: the dump is long, and the main run's conditions stay the recipe's.
    run = recipe.run.model_copy(update={"args": (*recipe.run.args, "--ignore-eos", "-n", "3")})
    box, log = rig.with_env({"GGML_SCHED_DEBUG": "2"}).box, rig.folder / "operations.log"
    traced = recipe.model_copy(update={"run": run})
    answer = llama_cli.answer(rig.binaries.program(CLI), traced, model.path, rig.flags, box, log)
    facts = read_facts(logfile.from_file(log), rig.log_format)
    if crash := judge_crash(operations.NAME, CLI, answer.session.status or 0, facts):
        return crash
    if answer.session.status != 0 or facts.timings.get("eval_tokens", 0) < 2:
        return unavailable(operations.NAME, f"the traced run decoded no token; see {log.name}")
    return operations.judge_operations(last_graph(logfile.from_file(log), rig.log_format), recipe)


def _arithmetic(recipe: Recipe, model: Model, offload: Offload, rig: Rig) -> Outcome:
    from harness.steps.arithmetic import compare_with_cpu  # imports numpy

    return compare_with_cpu(recipe, model, offload, rig)


def _backend_ops(recipe: Recipe, device: str, operation: str, rig: Rig) -> Outcome:
    if BACKEND_OPS not in rig.binaries.build.files:
        return unavailable(backend_ops.NAME, f"this llama.cpp has no {BACKEND_OPS}")
    log = rig.folder / f"backend-ops-{''.join(filter(str.isalnum, device))}-{operation}.log"
    chosen = () if operation == "ALL" else ("-o", operation)
    argv: process.Argv = [rig.binaries.program(BACKEND_OPS), "test", "-b", device, *chosen]
    done = process.run(argv, env=rig.box.env, cwd=rig.box.cwd, timeout=recipe.run.timeout, log=log)
    status = None if done.stopped else done.status
    return backend_ops.judge_backend_ops(logfile.from_file(log), status, f"{device} for {operation}")
