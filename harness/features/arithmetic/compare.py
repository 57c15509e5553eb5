"""Run one case, measure it against the reference or the CPU, and find where they part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from harness.checks.evidence import process_of
from harness.features.arithmetic.checks import plan
from harness.features.arithmetic.checks.logits import (
    CACHE_ROUNDING,
    CPU,
    DEVICE,
    ROUNDED_ACTIVATIONS,
    check_sides,
    limits_of,
    process_name,
)
from harness.features.arithmetic.checks.plan import ATTENTION, CONTROL, EMBEDDINGS, LOGITS, Batch, Case, Chunk
from harness.features.arithmetic.distances import Logits, compare, first_divergence, has_no_number
from harness.features.arithmetic.generated import TEXT, generated_model
from harness.features.arithmetic.probe import Computed, Request
from harness.features.arithmetic.reference import reference_logits
from harness.features.arithmetic.sides import fixed_text, side_of, why_no_probe, with_probe, with_server
from harness.ggml_types import TENSOR_TYPES, TYPE_NUMBERS
from harness.models.gguf_file import Model, open_unhashed
from harness.parsers import device_names
from harness.processes import runner
from harness.processes.context import Context
from harness.processes.observe import has_experts
from harness.schema.build import BINDING, SERVER
from harness.schema.observation import ComparedCase, Divergence, Errors, Observation
from harness.system import files

# A row of a real model's logits can take 1 MB.
_MODEL_STRIDE = 16
_UNKNOWN_TYPE = re.compile(r"has invalid ggml type (\d+)")
# As SYCL and Metal say it.
_NO_KERNEL = re.compile(
    r"unsupport (?:src0 )?data type[= ](\w+)|Asserting on type (\d+)"
    r"|Function kernel_mul_m[mv]_(?:id_)?(\w+)_f(?:16|32)\w* was not found"
)


@dataclass
class Comparer:
    context: Context
    first_device: str
    method: Literal["probe", "server"] | None = "probe"
    why_no_probe: str = ""

    def __post_init__(self) -> None:
        if self.context.binaries.main != BINDING and (why := why_no_probe(self.context)):
            self._give_up_probe(why)

    def compare(self, case: Case) -> ComparedCase:
        path = generated_model(case.design) if case.design else case.path
        model = open_unhashed(Path(path)) if path else self.context.model
        if case.is_users and not self.context.workload.generates:
            return self._compare_results(case)
        text = TEXT if case.design else fixed_text()
        request = Request(text, plan.batches(case), _MODEL_STRIDE if case.is_users else 1)
        computed = self._compute(case, model, request, case.side)
        if isinstance(computed, str):
            return self._without_logits(case, model, request, computed)
        expected = self._expected(case, model, request, computed)
        if isinstance(expected, str):
            return self._found(case, gap=expected, errors=_errors_alone(computed))
        found = self._measure(case, model, expected, computed)
        if found.method == "probe" and (excess := limits_of(self.context.folder).first_excess(found)):
            watching = request._replace(watched=excess.scenario)
            return found.model_copy(update={"divergence": self._locate(case, model, watching, excess)})
        return found

    def has_failed(self, found: ComparedCase) -> bool:
        problem = check_sides(self.context.folder, found)
        return bool(limits_of(self.context.folder).first_excess(found) or (problem and problem.failure))

    def _found(self, case: Case, **fields: Any) -> ComparedCase:
        own = {key: getattr(case, key) for key in ("name", "side", "against", "variant", "is_emulated", "left_out")}
        coarsest = max(case.cache_types, key=lambda kind: CACHE_ROUNDING.get(kind or "", 0))
        return ComparedCase(
            **{**own, "method": self.method, "cache_type": coarsest, **fields}, is_architecture=bool(case.path)
        )

    def _without_logits(self, case: Case, model: Model, request: Request, why: str) -> ComparedCase:
        """Try again with less, or without the probe. A crash counts only if the probe is not its cause."""
        if reduced := self._reduced(case):
            return self.compare(reduced)
        if self.has_failed(lost := self._found(case, gap=why)):
            if case.against == CPU:
                self._compute(case, model, request, CPU)
            elif self.method == "probe" and not self._passes_control() and self.context.binaries.has(SERVER):
                self._give_up_probe("these binaries crash with the probe")
                return self.compare(case)
        return lost

    def _passes_control(self) -> bool:
        """Whether the probe can decode a few tokens, which asks nothing of a kernel that the canary has not."""
        assert CONTROL.design
        model = open_unhashed(generated_model(CONTROL.design))
        request = Request(TEXT, [Batch(CONTROL.name, (Chunk(0, 0, 2), Chunk(1, 0, 2)))], 1)
        return bool(with_probe(self._side(CONTROL, model, CPU), request, process_name(CONTROL.name, CPU)))

    def _expected(self, case: Case, model: Model, request: Request, computed: Computed) -> Logits | str:
        if case.against == CPU:
            cpu = self._compute(case, model, request, CPU)
            if isinstance(cpu, str):
                return cpu
            if why := _why_not_of(CPU, cpu):
                return why
            return "the CPU's own logits hold NaN or infinity" if has_no_number(cpu.logits) else cpu.logits
        sequences: dict[int, list[int]] = {}
        for planned, token in zip(request.planned, computed.tokens, strict=True):
            sequences.setdefault(planned.sequence, []).append(token)
        logits = reference_logits(model, list(sequences.values()))
        return np.array([logits[row.sequence][row.position] for row in computed.rows])

    def _compare_results(self, case: Case) -> ComparedCase:
        """An embedding model or a reranker has no logits, so its results for the fixed texts are compared."""
        sides = []
        for side in (CPU, DEVICE):
            own, name = self._side(case, self.context.model, side), process_name(case.name, side)
            if not (results := runner.run(own, name, retries=False).process.observation.answers.results):
                return ComparedCase(name=case.name, gap=f"{name} gave no results")
            sides.append(np.array(results.rows, np.float32))
        errors = compare(sides[0], sides[1], ["the fixed texts"] * len(sides[0]), {LOGITS: slice(None)})
        return ComparedCase(name=case.name, errors=tuple(errors))

    def _measure(self, case: Case, model: Model, expected: Logits, computed: Computed) -> ComparedCase:
        is_binding = self.context.binaries.main == BINDING and not computed.backends
        if self.method == "probe" and not (computed.backends or is_binding):
            return self._found(case, gap="the probe saw no matrix product")
        if why := _why_not_of(case.side, computed):
            return self._found(case, gap=why)
        if not (case.repacks or "--no-repack" in self.context.flags):
            case = case._replace(left_out=(*case.left_out, "--no-repack, which these binaries lack"))
        parts = case.design.parts if case.design else {LOGITS: slice(None)}
        if case.design and case.design.shows_embeddings:
            parts = {EMBEDDINGS: slice(plan.FIRST_WORD, None)}
        numbers = {tensor.type for header in model.headers for tensor in header.tensors}
        types = {kind.name for number, kind in TENSOR_TYPES.items() if number in numbers}
        return self._found(
            case,
            method="binding" if is_binding else self.method,
            library=computed.library,
            errors=tuple(compare(expected, computed.logits, computed.scenarios, parts)),
            on_host=parts_on_host(case.design, computed.backends) if case.design and case.side == DEVICE else (),
            rounding_types=tuple(kind for kind in ROUNDED_ACTIVATIONS if kind in types),
            has_experts=not case.design and has_experts(model),
        )

    def _locate(self, case: Case, model: Model, request: Request, excess: Errors) -> Divergence | None:
        """Stopping after each operation prevents fused kernels, so this is a second run and not the first.

        A device's operations are held to the CPU's. Of the CPU's own, only one that gives NaN stands out.
        """
        if case.side == CPU and excess.mean is not None:
            return None
        last = max(index for index, each in enumerate(request.batches) if each.scenario == request.watched)
        request = request._replace(batches=request.batches[: last + 1])
        with self.context.progress.step("Looking for the first operation that diverges"):
            runs = [
                with_probe(self._side(case, model, side), request, process_name(case.name, f"{side}-nodes"))
                for side in dict.fromkeys((CPU, case.side))
            ]
        cpu, own = (each.nodes if each else () for each in (runs[0], runs[-1]))
        finite = [node._replace(sketch=np.nan_to_num(node.sketch, posinf=0, neginf=0)) for node in cpu]
        return first_divergence(finite if case.side == CPU else cpu, own)

    def _reduced(self, case: Case) -> Case | None:
        """Return the case without what kept it from loading: something new, a buffer's name, or a long context."""
        name, design = process_name(case.name, case.side), case.design
        process, log = process_of(self.context.folder, name), files.read_fact(self.context.folder.path(f"{name}.log"))

        def without(what: str, **changes: Any) -> Case:
            return case._replace(left_out=(*case.left_out, what), **changes)

        # Old binaries may exit before their log is written.
        is_mute = bool(
            process and process.observation.status == 1 and not (process.log.failure or process.log.load.splits)
        )
        if design and (lacking := types_not_supported(design.types, log, case.side, is_mute)):
            kept = tuple(kind for kind in design.types if kind not in lacking)
            return without(", ".join(lacking), design=design._replace(types=kept))
        if design and design.embeddings != "F32" and "unknown buffer type" in log:
            return without("embeddings on the device", design=design._replace(embeddings="F32"))
        lacks_memory = process and process.log.failure and process.log.failure.class_ == "allocation"
        if lacks_memory and case.prompt > plan.SHALLOW:
            return without(f"the prompt past {plan.SHALLOW} tokens, for lack of memory", prompt=plan.SHALLOW)
        return None

    def _side(self, case: Case, model: Model, side: str) -> Context:
        return side_of(self.context, case, model, side, self.first_device)

    def _compute(self, case: Case, model: Model, request: Request, side: str) -> Computed | str:
        """Return the logits, or why there are none."""
        context, name = self._side(case, model, side), process_name(case.name, side)
        if self.method == "probe":
            computed, seen = with_probe(context, request, name), context.folder.read(name, Observation)
            # A program that has answered its own prompt has not let the probe in. Both sides must use one method.
            if computed or side != case.side or not seen or seen.status != 0:
                return computed or f"the probe gave no logits; see {name}.log"
            self._give_up_probe("the probe has no effect on these binaries")
        return with_server(context, request, name) if self.method else f"there is no {SERVER}, and {self.why_no_probe}"

    def _give_up_probe(self, why: str) -> None:
        self.why_no_probe, self.method = why, "server" if self.context.binaries.has(SERVER) else None
        if self.method:
            self.context.progress.notice(f"{SERVER} computes the logits, since {why}.")


def types_not_supported(types: Sequence[str], log: str, side: str, is_mute: bool) -> list[str]:
    """Return those that the binaries are too old for, or a rare one for which a device has no kernel."""
    if unknown := _UNKNOWN_TYPE.search(log):  # types are numbered as they come
        return [kind for kind in types[1:] if TYPE_NUMBERS[kind] >= int(unknown[1])]
    if side == DEVICE and (found := _NO_KERNEL.search(log)):
        word = "".join(found.groups("")).upper()
        return [kind for kind in types if kind in plan.RARE_TYPES and word in (kind, str(TYPE_NUMBERS[kind]))]
    recent = (kind for kind in types if is_mute and TYPE_NUMBERS[kind] >= TYPE_NUMBERS["TQ1_0"])
    return sorted(recent, key=TYPE_NUMBERS.__getitem__)[-1:]


def _why_not_of(side: str, computed: Computed) -> str:
    """Return why the logits are not the work of this side, as far as its operations could be seen."""
    if computed.backends and all(device_names.is_host(backend) for backend, *_ in computed.backends) != (side == CPU):
        return "a device did some of the CPU's work" if side == CPU else "no matrix product was seen on the device"
    return ""


def _errors_alone(device: Computed) -> tuple[Errors, ...]:
    """Return the errors that need no reference: logits that are NaN or infinite, or all equal."""
    errors = compare(device.logits, device.logits, device.scenarios, {LOGITS: slice(None)})
    return tuple(each for each in errors if each.mean is None)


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
