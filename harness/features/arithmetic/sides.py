"""Start the process that computes one side of a case."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.checks.evidence import RUN, process_of
from harness.checks.process import judge_auxiliary
from harness.features.arithmetic import probe
from harness.features.arithmetic.checks import plan
from harness.features.arithmetic.checks.logits import CPU, DEVICE
from harness.features.arithmetic.checks.plan import Case
from harness.features.arithmetic.checks.variants import library_of
from harness.features.arithmetic.probe import Computed, Request
from harness.features.run.checks.canary import canary_recipe
from harness.launchers.base import Qemu
from harness.llama_flags import BACKEND_SAMPLING, Effect, has_effect
from harness.models.gguf_file import Model
from harness.parsers.server_answers import RequestError
from harness.processes import runner
from harness.processes.context import Context
from harness.processes.server import serve
from harness.programs.flags import Flags
from harness.recipe.shipped import RECIPES
from harness.schema.model import Workload
from harness.schema.observation import Observation
from harness.schema.recipe import Expectations, Recipe
from harness.schema.settings import ServerSettings
from harness.system import native

PROBE = "probe"
_PLACING: tuple[Effect, ...] = ("places", "moves tensors")


def fixed_text() -> str:
    return (RECIPES / "sets/prose.txt").read_text(encoding="utf-8")


def why_no_probe(context: Context) -> str | None:
    """The probe is preloaded as the tracer is, so it has no effect where the tracer had none."""
    run = context.folder.read(RUN, Observation)
    untraced = run and not run.can_preload and run.why_untraced
    return untraced or None if native.library(PROBE) else native.why_missing(PROBE)


def logits_on_the_cpu(context: Context, case: Case, request: Request) -> Computed | str:
    """Return the logits of the context's model without its adapters, or why there are none."""
    side, name = side_of(context, case, context.model, CPU, "", "changes weights"), f"{case.name}-{CPU}"
    computed, process = with_probe(side, request, name), process_of(context.folder, name)
    against = process and judge_auxiliary(case.name, name, process, Expectations(offload="none"))
    return against.check.detail if against else computed or f"the probe gave no logits; see {name}.log"


def side_of(context: Context, case: Case, model: Model, side: str, first_device: str, *without: Effect) -> Context:
    """Return the context in which one side computes a case. Only the text model of a vision model is run."""
    recipe = context.recipe if case.is_users else _generated_recipe(context.recipe, case)
    if not case.is_users or context.workload is Workload.VISION:
        context = context.changed(workload=Workload.CHAT)
    if case.variant:
        context = _with_variant(context, case.variant, case.needs_qemu)
    is_placed_here = side == CPU or case.device
    without += ("adds a model", "sizes", *(_PLACING if is_placed_here else ()))
    groups = context.flags.grouped(recipe.run.args)
    kept = (
        (flag, *values) for flag, values in groups if not (has_effect(flag, *without) or BACKEND_SAMPLING.has(flag))
    )
    # llama.cpp aborts if a model with an encoder is given several sequences.
    sequences = 1 if context.workload is Workload.ENCODER_DECODER else plan.SEQUENCES
    own = ("--parallel", str(sequences), *_own_args(context.flags, case, side, first_device))
    args = [*own, *(word for group in kept for word in group)]
    sizes = {"slots": None, "context": case.context, "batch": max(plan.DEEP, recipe.run.micro_batch or 0)}
    recipe = recipe.with_run(args=tuple(args), prompt="Hi", tokens=1, **sizes).model_copy(
        update={"server": ServerSettings()}
    )
    return context.with_recipe(
        _placed(recipe, None if side == CPU else case.device) if is_placed_here else recipe, model
    )


def _with_variant(context: Context, variant: str, needs_qemu: bool) -> Context:
    if needs_qemu and (needs := context.binaries.build.needs):
        context = context.changed(box=replace(context.box, launcher=Qemu("max", needs.machine)))
    return context.with_env({probe.VARIANT_VARIABLE: str(context.binaries.path(library_of(variant)))})


def _own_args(flags: Flags, case: Case, side: str, first_device: str) -> Iterator[str]:
    if "--no-warmup" in flags:
        yield "--no-warmup"
    if case.is_unified and "-kvu" in flags:
        yield "-kvu"
    if not case.repacks and "--no-repack" in flags:
        yield "--no-repack"
    if side == DEVICE and case.design and case.design.embeddings != "F32" and "-ot" in flags:
        yield from ("-ot", f"token_embd={case.device or first_device}")  # llama.cpp would leave it on the host


def _placed(recipe: Recipe, device: str | None) -> Recipe:
    """Return the recipe for this one device, or for the CPU."""
    env = {name: value for name, value in recipe.run.env.items() if not has_effect(name, *_PLACING)}
    recipe = recipe.with_run(env=env, devices=(device,) if device else (), tensor_split=(), cpu_moe=None)
    on_the_cpu = {"backend": "cpu", "expect": recipe.expect.model_copy(update={"offload": "none"})}
    return recipe if device else recipe.model_copy(update=on_the_cpu)


def _generated_recipe(recipe: Recipe, case: Case) -> Recipe:
    """Like the canary, a generated model takes over only the choice of devices and of the attention kernels."""
    recipe, (keys, values) = canary_recipe(recipe), case.cache_types
    attention = case.flash_attention or recipe.run.flash_attention
    return recipe.with_run(
        flash_attention=attention, micro_batch=plan.MICRO_BATCH, cache_type_k=keys, cache_type_v=values
    )


def with_probe(context: Context, request: Request, name: str) -> Computed | None:
    """The binding's script reads the request itself if there is no probe."""
    preloading = native.preloading(library, context.box.env) if (library := native.library(PROBE)) else {}
    with TemporaryDirectory(prefix="llama-harness-") as folder:
        probe.write_request(Path(folder), request)
        runner.run(context.with_env({**preloading, probe.PROBE_VARIABLE: folder}), name, retries=False)
        if why := probe.why_unusable(Path(folder)):
            context.progress.notice(f"The probe cannot be used: {why}.")
        return probe.read_probe(Path(folder), request)


def with_server(context: Context, request: Request, name: str) -> Computed | str:
    runner.remove_files(context, name)
    computed: Computed | str
    with serve(context, name) as live:
        try:
            live.await_health()
            live.examine()
            computed = probe.ask_server(live.endpoint, request, context.model.identity.tokenizer.vocab_size or 0)
            live.stop()
        except RequestError as error:
            computed = str(error)
            live.give_up(error)
        context.folder.write(name, live.seen)
    return computed
