"""Hold each device, the CPU and each of its variants to the reference, and run llama.cpp's kernel tests."""

from collections.abc import Iterator, Sequence

from harness.backends import is_on
from harness.checks.evidence import RUN, process_of
from harness.checks.placement.check import offload_of
from harness.features.arithmetic.checks import architectures, backend_ops, plan, tries_architectures, variants
from harness.features.arithmetic.checks.logits import (
    CANNOT_EXECUTE,
    CPU,
    MODEL,
    NAME,
    OBSERVED,
    QUICK,
    TURNED_OFF,
    limits_of,
    process_name,
)
from harness.features.arithmetic.checks.plan import Case
from harness.features.run.checks.canary import may_change_attention, splits_tensors
from harness.features.run.checks.each_device import as_word, devices_of_the_run
from harness.ggml_types import TENSOR_TYPES
from harness.launchers.base import LOCAL, Qemu
from harness.processes import runner
from harness.processes.context import Context, Parts, Step
from harness.schema.build import ARCHITECTURES, BACKEND_OPS, SERVER
from harness.schema.model import Workload
from harness.schema.observation import BackendOps, ComparedCase, ComparedLogits, Observation
from harness.schema.recipe import Recipe
from harness.schema.results import Device
from harness.system import native


def steps_for(recipe: Recipe) -> tuple[Step, ...]:
    is_static = not is_on(recipe.build.options.get("BUILD_SHARED_LIBS", "ON"))
    lacks_probe = is_static or recipe.run.emulate or not native.library("probe")
    needs_server = (lacks_probe and recipe.witnesses.arithmetic != "off") or tries_architectures(recipe)
    return (
        Step((QUICK,), _run_quick),
        Step((NAME,), _run_cases, (SERVER,) if needs_server else ()),
        Step((variants.NAME,), _run_variants),
        Step((architectures.NAME,), _run_architectures, (ARCHITECTURES,) if tries_architectures(recipe) else ()),
        Step((backend_ops.NAME,), _test_kernels, (BACKEND_OPS,) if recipe.witnesses.backend_ops else ()),
    )


def _run_quick(context: Context) -> Parts:
    run = context.folder.read(RUN, Observation)
    is_off = context.recipe.witnesses.arithmetic == "off"
    if is_off and run and not run.can_preload and run.why_untraced:  # a server would take longer than was asked for
        found = [ComparedCase(name=plan.QUICK.name, method=None, gap=f"it needs the probe, and {run.why_untraced}")]
    else:
        cases = (plan.QUICK, plan.QUICK_UNFUSED) if may_change_attention(context.recipe) else (plan.QUICK,)
        found = list(_compared(context, _on_each(context, cases), " of one batch"))
    context.folder.write(QUICK, ComparedLogits(cases=tuple(found)))
    yield None


def _run_cases(context: Context) -> Parts:
    is_off = context.recipe.witnesses.arithmetic == "off"
    found = () if is_off else tuple(_compared(context, list(_cases(context))))
    context.folder.write(OBSERVED, ComparedLogits(cases=found))
    yield None


def _run_variants(context: Context) -> Parts:
    chosen = variants.chosen(context.folder)
    left = [each for each in variants.shipped(context.folder.record) if each not in chosen]
    found: list[ComparedCase] = []
    while left and (not found or found[-1].method is None or _is_sound(context, found[-1])):
        found += _on_variant(context, left.pop(0))
    context.folder.write(variants.NAME, ComparedLogits(cases=tuple(found), not_reached=tuple(left)))
    yield None


def _run_architectures(context: Context) -> Parts:
    from harness.features.arithmetic.architectures import compare_architectures  # imports numpy

    found = (compare_architectures(context, each.name) for each in _devices(context))
    context.folder.write(architectures.NAME, next(found, ComparedLogits(cases=())))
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


def _compared(context: Context, cases: Sequence[Case], of: str = "") -> Iterator[ComparedCase]:
    """The first case that fails or is not finished decides the verdict, so none follows it."""
    from harness.features.arithmetic.compare import Comparer  # imports numpy

    comparer = Comparer(context, next((each.name for each in _devices(context)), ""))
    with context.progress.step(f"Checking the arithmetic{of}") as advance:
        for done, case in enumerate(cases):
            advance(done, len(cases))
            yield (found := comparer.compare(case))
            if not _is_sound(context, found):
                return


def _is_sound(context: Context, case: ComparedCase) -> bool:
    return not (case.gap or limits_of(context.folder).first_excess(case))


def _on_variant(context: Context, variant: str) -> list[ComparedCase]:
    """Try it on this CPU, and then under qemu. The probe ends the program if the variant says that it cannot run."""

    def not_run(why: str) -> list[ComparedCase]:
        return [ComparedCase(name=variant, side="cpu", variant=variant, method=None, gap=why)]

    if context.recipe.witnesses.arithmetic == "off":
        return not_run(TURNED_OFF)
    done = context.folder.read(OBSERVED, ComparedLogits)
    if not (done and all(each.method == "probe" for each in done.cases)):
        return not_run("only the probe can choose a variant, and it has no effect here")
    cases = [case._replace(name=f"{case.name}-{as_word(variant)}", variant=variant) for case in _cpu_cases(context)]
    needs, name = context.binaries.build.needs, process_name(cases[0].name, CPU)
    has_qemu = (context.box.launcher is LOCAL or context.recipe.run.emulate) and needs and Qemu.find(needs.machine)
    for each in (cases, [case.emulated()._replace(needs_qemu=True) for case in cases]) if has_qemu else (cases,):
        found = list(_compared(context, each, f" of the variant {variant}"))
        if not ((seen := context.folder.read(name, Observation)) and seen.status == CANNOT_EXECUTE):
            return found
    runner.remove_files(context, name)
    return not_run("neither this CPU nor qemu can execute it" if has_qemu else "this CPU cannot execute it")


def _cpu_cases(context: Context) -> Sequence[Case]:
    return [case.emulated() if context.recipe.run.emulate else case for case in plan.FOR_THE_CPU]


def _on_each(context: Context, cases: Sequence[Case]) -> Sequence[Case]:
    """A generated model is too small to reach every device of a split, so each device gets it alone."""
    names = devices_of_the_run(context.folder)
    if len(names) <= 1 and not splits_tensors(context.recipe.run):
        return cases
    return [case._replace(name=f"{case.name}-{as_word(name)}", device=name) for case in cases for name in names]


def _cases(context: Context) -> Iterator[Case]:
    """The CPU comes first, since a device's operations and the user's model are held to it."""
    run, model = context.recipe.run, context.model
    tensors = (each for header in model.headers for each in header.tensors if each.name == "token_embd.weight")
    embeddings = next((TENSOR_TYPES[each.type].name for each in tensors if each.type in TENSOR_TYPES), None)
    yield from _cpu_cases(context)
    yield from plan.for_the_cpu_once(embeddings, (run.cache_type_k, run.cache_type_v))
    if not (devices := _devices(context)):
        return
    is_software = any(each.software for each in devices)
    generated = plan.FOR_SOFTWARE if is_software else plan.FOR_A_GPU
    yield from _on_each(context, generated)
    if not context.recipe.witnesses.is_deep:
        return
    if not model.is_canary:
        trained = model.headers[0].number(f"{model.identity.architecture}.context_length")
        prompt = plan.prompt_for(model.identity.bytes, trained, is_software)
        left_out = tuple(
            f"the {each.role}"
            for each in context.extras
            if not each.is_in_arguments or each.role in ("projector", "draft")
        )
        case = Case(MODEL, None, prompt, is_unified=run.slots is None, left_out=left_out, against="cpu")
        # Only one sequence has been through the encoder.
        yield (
            case._replace(prompt=min(prompt, plan.QUICK.prompt), is_brief=True)
            if context.workload is Workload.ENCODER_DECODER
            else case
        )
    elif any(types := (run.cache_type_k, run.cache_type_v)):
        # The canary's thresholds turn rounding into large differences on any text but its own.
        case = generated[0]._replace(name="recipe", flash_attention=None, cache_types=types, against="cpu")
        yield from _on_each(context, [case])
