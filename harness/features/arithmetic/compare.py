"""Run one case of the arithmetic witness on both sides, and find where they part."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np

from harness.checks.evidence import RUN, process_of
from harness.checks.process import judge_auxiliary
from harness.features.arithmetic import probe
from harness.features.arithmetic.checks import plan
from harness.features.arithmetic.checks.logits import (
    CPU,
    DEVICE,
    ROUNDED_ACTIVATIONS,
    check_sides,
    limits_of,
    process_name,
)
from harness.features.arithmetic.checks.plan import ATTENTION, LOGITS, Case
from harness.features.arithmetic.distances import compare, first_divergence, has_no_number
from harness.features.arithmetic.generated import generated_model
from harness.features.arithmetic.probe import Computed, Request
from harness.features.run.checks.canary import canary_recipe
from harness.ggml_types import TENSOR_TYPES
from harness.llama_flags import BACKEND_SAMPLING, Effect, has_effect
from harness.models.gguf_file import Model, open_unhashed
from harness.parsers import device_names
from harness.parsers.server_answers import RequestError
from harness.processes import runner
from harness.processes.context import Context
from harness.processes.observe import has_experts
from harness.processes.server import serve
from harness.programs.flags import Flags
from harness.recipe.shipped import RECIPES
from harness.schema.build import SERVER
from harness.schema.model import Workload
from harness.schema.observation import ComparedCase, Errors, Observation
from harness.schema.recipe import Expectations, Recipe
from harness.schema.settings import ServerSettings
from harness.system import files, native

_PROBE = "probe"
# A row of a real model's logits can take 1 MB.
_MODEL_STRIDE = 16
_PLACING: tuple[Effect, ...] = ("places", "moves tensors")
_UNKNOWN_TYPE = re.compile(r"has invalid ggml type (\d+)")


@dataclass
class Comparer:
    context: Context
    first_device: str
    method: Literal["probe", "server"] | None = "probe"
    why_no_probe: str = ""

    def compare(self, case: Case) -> ComparedCase:
        model = open_unhashed(generated_model(case.design)) if case.design else self.context.model
        if not (case.design or self.context.workload.generates):
            return self._compare_results(case)
        request = Request(fixed_text(), plan.batches(case), 1 if case.design else _MODEL_STRIDE)
        device = self._compute(case, model, request, DEVICE)
        if isinstance(device, str):
            if reduced := self._reduced(case):
                return self.compare(reduced)
            if self.has_failed(lost := ComparedCase(name=case.name, method=self.method, gap=device)):
                self._compute(case, model, request, CPU)  # shows whether the crash is the device's
            return lost
        cpu = self._compute(case, model, request, CPU)
        if isinstance(cpu, str) or has_no_number(cpu.logits):
            gap = cpu if isinstance(cpu, str) else "the CPU's own logits hold NaN or infinity"
            return ComparedCase(name=case.name, method=self.method, gap=gap, errors=_errors_alone(device))
        found = self._measure(case, model, cpu, device)
        if self.method == "probe" and (excess := limits_of(self.context.folder).first_excess(found)):
            return self._located(found, case, model, request._replace(watched=excess.scenario))
        return found

    def _compare_results(self, case: Case) -> ComparedCase:
        """An embedding model or a reranker has no logits, so its results for the fixed texts are compared."""
        sides = []
        for side in (CPU, DEVICE):
            own = side_of(self.context, case, self.context.model, side, self.first_device)
            seen = runner.run(own, name := process_name(case.name, side), retries=False).process.observation
            if not seen.answers.results:
                return ComparedCase(name=case.name, gap=f"{name} gave no results")
            sides.append(np.array(seen.answers.results.rows, np.float32))
        errors = compare(sides[0], sides[1], ["the fixed texts"] * len(sides[0]), {LOGITS: slice(None)})
        return ComparedCase(name=case.name, errors=tuple(errors))

    def has_failed(self, found: ComparedCase) -> bool:
        problem = check_sides(self.context.folder, found)
        return bool(limits_of(self.context.folder).first_excess(found) or (problem and problem.failure))

    def _measure(self, case: Case, model: Model, cpu: Computed, device: Computed) -> ComparedCase:
        found = ComparedCase(name=case.name, method=self.method, left_out=case.left_out)
        if not all(device_names.is_host(backend) for backend, *_ in cpu.backends):
            return found.model_copy(update={"gap": "a device did some of the CPU's work"})
        if self.method == "probe" and all(device_names.is_host(backend) for backend, *_ in device.backends):
            return found.model_copy(update={"gap": "no matrix product was seen to run on the device"})
        parts = case.design.parts if case.design else {LOGITS: slice(None)}
        types = {
            TENSOR_TYPES[tensor.type].name
            for header in model.headers
            for tensor in header.tensors
            if tensor.type in TENSOR_TYPES
        }
        return found.model_copy(
            update={
                "errors": tuple(compare(cpu.logits, device.logits, cpu.scenarios, parts)),
                "on_host": parts_on_host(case.design, device.backends) if case.design else (),
                "rounding_types": tuple(kind for kind in ROUNDED_ACTIVATIONS if kind in types),
                "has_experts": not case.design and has_experts(model),
            }
        )

    def _located(self, found: ComparedCase, case: Case, model: Model, request: Request) -> ComparedCase:
        """Stopping after each operation prevents fused kernels, so this is a second run and not the first."""
        last = max(index for index, each in enumerate(request.batches) if each.scenario == request.watched)
        request = request._replace(batches=request.batches[: last + 1])
        with self.context.progress.step("Looking for the first operation that diverges"):
            cpu, device = (
                _with_probe(
                    side_of(self.context, case, model, side, self.first_device),
                    request,
                    process_name(case.name, f"{side}-nodes"),
                )
                for side in (CPU, DEVICE)
            )
        return found.model_copy(update={"divergence": cpu and device and first_divergence(cpu.nodes, device.nodes)})

    def _reduced(self, case: Case) -> Case | None:
        """Return the case without what kept it from loading: a new type, a buffer's name, or a long context."""
        name = process_name(case.name, DEVICE)
        process, log = process_of(self.context.folder, name), files.read_fact(self.context.folder.path(f"{name}.log"))
        named = _UNKNOWN_TYPE.search(log)
        if named and case.design and (unknown := TENSOR_TYPES[int(named[1])].name) in case.design.types[1:]:
            design = case.design._replace(types=tuple(kind for kind in case.design.types if kind != unknown))
            return case._replace(design=design, left_out=(*case.left_out, unknown))
        if case.design and case.design.embeddings != "F32" and "unknown buffer type" in log:
            design = case.design._replace(embeddings="F32")
            return case._replace(design=design, left_out=(*case.left_out, "embeddings on the device"))
        lacks_memory = process and process.log.failure and process.log.failure.class_ == "allocation"
        if lacks_memory and case.prompt > plan.SHALLOW:
            lost = f"the prompt past {plan.SHALLOW} tokens, for lack of memory"
            return case._replace(prompt=plan.SHALLOW, left_out=(*case.left_out, lost))
        return None

    def _compute(self, case: Case, model: Model, request: Request, side: str) -> Computed | str:
        """Return the logits, or why there are none."""
        context, name = side_of(self.context, case, model, side, self.first_device), process_name(case.name, side)
        if self.method == "probe" and native.library(_PROBE):
            computed, seen = _with_probe(context, request, name), context.folder.read(name, Observation)
            run = context.folder.read(RUN, Observation)
            # Both sides must use one method. Where the tracer works, a program that failed would fail as a server too.
            if computed or side == CPU or (seen and seen.status != 0 and run and run.traced):
                return computed or f"the probe gave no logits; see {name}.log"
        if self.method == "probe":
            self._give_up_probe()
        return _with_server(context, request, name) if self.method else f"there is no {SERVER}, and {self.why_no_probe}"

    def _give_up_probe(self) -> None:
        is_built = native.library(_PROBE)
        self.why_no_probe = "the probe has no effect on these binaries" if is_built else native.why_missing(_PROBE)
        self.method = "server" if self.context.binaries.has(SERVER) else None
        if self.method:
            self.context.progress.notice(f"{SERVER} computes the logits, since {self.why_no_probe}.")


def fixed_text() -> str:
    return (RECIPES / "sets/prose.txt").read_text(encoding="utf-8")


def why_no_probe(context: Context) -> str | None:
    """The probe is preloaded as the tracer is, so it has no effect where the tracer had none."""
    run = context.folder.read(RUN, Observation)
    untraced = run and not run.can_preload and run.why_untraced
    return untraced or None if native.library(_PROBE) else native.why_missing(_PROBE)


def logits_on_the_cpu(context: Context, case: Case, request: Request) -> Computed | str:
    """Return the logits of the context's model without its adapters, or why there are none."""
    side, name = side_of(context, case, context.model, CPU, "", "changes weights"), f"{case.name}-{CPU}"
    computed, process = _with_probe(side, request, name), process_of(context.folder, name)
    against = process and judge_auxiliary(case.name, name, process, Expectations(offload="none"))
    return against.check.detail if against else computed or f"the probe gave no logits; see {name}.log"


def side_of(context: Context, case: Case, model: Model, side: str, first_device: str, *without: Effect) -> Context:
    """Return the context in which one side computes a case. Only the text model of a vision model is run."""
    recipe = _generated_recipe(context.recipe, case) if case.design else context.recipe
    if case.design or context.workload is Workload.VISION:
        context = context.changed(workload=Workload.CHAT)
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


def _own_args(flags: Flags, case: Case, side: str, first_device: str) -> Iterator[str]:
    if "--no-warmup" in flags:
        yield "--no-warmup"
    if case.is_unified and "-kvu" in flags:
        yield "-kvu"
    if side == DEVICE and case.design and case.design.embeddings != "F32" and "-ot" in flags:
        yield from ("-ot", f"token_embd={case.device or first_device}")  # llama.cpp would leave it on the host


def _placed(recipe: Recipe, device: str | None) -> Recipe:
    """Return the recipe for this one device, or for the CPU."""
    env = {name: value for name, value in recipe.run.env.items() if not has_effect(name, *_PLACING)}
    recipe = recipe.with_run(env=env, devices=(device,) if device else (), tensor_split=(), cpu_moe=None)
    on_the_cpu = {"backend": "cpu", "expect": recipe.expect.model_copy(update={"offload": "none"})}
    return recipe if device else recipe.model_copy(update=on_the_cpu)


def _errors_alone(device: Computed) -> tuple[Errors, ...]:
    """Return the errors that need no reference: logits that are NaN or infinite, or all equal."""
    errors = compare(device.logits, device.logits, device.scenarios, {LOGITS: slice(None)})
    return tuple(each for each in errors if each.mean is None)


def _generated_recipe(recipe: Recipe, case: Case) -> Recipe:
    """Like the canary, a generated model takes over only the choice of devices and of the attention kernels."""
    recipe, (keys, values) = canary_recipe(recipe), case.cache_types
    attention = case.flash_attention or recipe.run.flash_attention
    return recipe.with_run(
        flash_attention=attention, micro_batch=plan.MICRO_BATCH, cache_type_k=keys, cache_type_v=values
    )


def parts_on_host(design: plan.Design, backends: frozenset[tuple[str, ...]]) -> tuple[str, ...]:
    """A node's name ends in the number of its block."""
    found = set()
    for backend, operation, name in backends:
        if device_names.is_host(backend):
            block = re.fullmatch(r"ffn_.*-(\d+)", name)
            if block:
                found.add(design.types[int(block[1])])
            elif operation.startswith("FLASH_ATTN") or name.startswith("kq"):
                found.add(ATTENTION)
    return tuple(part for part in design.parts if part in found)


def _with_probe(context: Context, request: Request, name: str) -> Computed | None:
    library = native.library(_PROBE)
    assert library
    with TemporaryDirectory(prefix="llama-harness-") as folder:
        probe.write_request(Path(folder), request)
        runner.run(
            context.with_env({**native.preloading(library, context.box.env), probe.PROBE_VARIABLE: folder}),
            name,
            retries=False,
        )
        if why := probe.why_unusable(Path(folder)):
            context.progress.notice(f"The probe cannot be used: {why}.")
        return probe.read_probe(Path(folder), request)


def _with_server(context: Context, request: Request, name: str) -> Computed | str:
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
