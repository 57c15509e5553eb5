"""Compute the same batches on the device and on the CPU, case by case, and run llama.cpp's kernel tests."""

from collections.abc import Iterator, Sequence

from harness.checks.evidence import RUN, process_of
from harness.checks.placement.check import offload_of
from harness.features.arithmetic.checks import backend_ops, plan
from harness.features.arithmetic.checks.logits import NAME, OBSERVED, QUICK, why_no_quick
from harness.features.arithmetic.checks.plan import Case
from harness.features.run.checks.canary import may_change_attention, splits_tensors
from harness.features.run.checks.each_device import as_word, devices_of_the_run
from harness.processes.context import Context, Parts, Step
from harness.schema.build import BACKEND_OPS, SERVER
from harness.schema.model import Workload
from harness.schema.observation import BackendOps, ComparedCase, ComparedLogits
from harness.schema.recipe import Recipe
from harness.schema.results import Device


def steps_for(recipe: Recipe) -> tuple[Step, ...]:
    compares = recipe.witnesses.arithmetic != "off" and recipe.expected_offload != "none"
    return (
        Step((QUICK,), _run_quick),
        Step((NAME,), _run_deep, (SERVER,) if compares else ()),
        Step((backend_ops.NAME,), _test_kernels, (BACKEND_OPS,) if recipe.witnesses.backend_ops else ()),
    )


def _run_quick(context: Context) -> Parts:
    cases = () if why_no_quick(context.folder) else _on_each(context, _quick_cases(context.recipe))
    context.folder.write(QUICK, ComparedLogits(cases=tuple(_compared(context, cases))))
    yield None


def _run_deep(context: Context) -> Parts:
    context.folder.write(OBSERVED, ComparedLogits(cases=tuple(_compared(context, list(_deep_cases(context))))))
    yield None


def _test_kernels(context: Context) -> Parts:
    statuses = {}
    for log, (device, operation) in backend_ops.tests_wanted(context.folder).items():
        if context.binaries.has(BACKEND_OPS):
            chosen = () if operation == "ALL" else ("-o", operation)
            with context.progress.step(f"Running {BACKEND_OPS} for {operation} on {device}"):
                done = context.run([*context.binaries.command(BACKEND_OPS), "test", "-b", device, *chosen], log)
            statuses[log] = None if done.stopped else done.status
    context.folder.write(backend_ops.NAME, BackendOps(statuses=statuses))
    yield None


def _devices(context: Context) -> Sequence[Device]:
    run = process_of(context.folder, RUN)
    return offload_of(run).devices if run else ()


def _compared(context: Context, cases: Sequence[Case]) -> Iterator[ComparedCase]:
    if not (cases and (devices := _devices(context))):
        return
    from harness.features.arithmetic.compare import Comparer  # imports numpy

    comparer = Comparer(context, devices[0].name)
    for number, case in enumerate(cases, start=1):
        with context.progress.step(f"Comparing with the CPU, {number} of {len(cases)}: {case.name}"):
            yield (found := comparer.compare(case))
        # What keeps the simplest case from running would stop the others too.
        if found.method is None or comparer.has_failed(found) or (number == 1 and found.gap):
            return


def _on_each(context: Context, cases: Sequence[Case]) -> Sequence[Case]:
    """A generated model is too small to reach every device of a split, so each device gets it alone."""
    names = devices_of_the_run(context.folder)
    if len(names) <= 1 and not splits_tensors(context.recipe.run):
        return cases
    return [case._replace(name=f"{case.name}-{as_word(name)}", device=name) for case in cases for name in names]


def _quick_cases(recipe: Recipe) -> tuple[Case, ...]:
    return (plan.QUICK, plan.QUICK_UNFUSED) if may_change_attention(recipe) else (plan.QUICK,)


def _deep_cases(context: Context) -> Iterator[Case]:
    is_software = any(each.software for each in _devices(context))
    generated = plan.FOR_SOFTWARE if is_software else plan.FOR_A_GPU
    yield from _on_each(context, (*_quick_cases(context.recipe), *generated))
    run, model = context.recipe.run, context.model
    if not model.is_canary:
        trained = model.headers[0].number(f"{model.identity.architecture}.context_length")
        prompt = plan.prompt_for(model.identity.bytes, trained, is_software)
        left_out = tuple(
            f"the {each.role}"
            for each in context.extras
            if not each.is_in_arguments or each.role in ("projector", "draft")
        )
        case = Case("model", None, prompt, is_unified=run.slots is None, left_out=left_out)
        # Only one sequence has been through the encoder.
        yield (
            case._replace(prompt=min(prompt, plan.QUICK.prompt), is_brief=True)
            if context.workload is Workload.ENCODER_DECODER
            else case
        )
    elif any(types := (run.cache_type_k, run.cache_type_v)):
        # The canary's thresholds turn rounding into large differences on any text but its own.
        case = generated[0]._replace(name="recipe", flash_attention=None, cache_types=types)
        yield from _on_each(context, [case])
