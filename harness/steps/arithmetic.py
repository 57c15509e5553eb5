"""Compute one text's logits on the CPU and twice on the device, for the arithmetic witness."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from harness.checks.arithmetic import NAME, PHASES
from harness.checks.evidence import process_of
from harness.checks.placement.check import offload_of
from harness.checks.process import RUN
from harness.models.header import read_header
from harness.programs.llama_results import TEXT, Side, logit_arguments
from harness.schema.build import RESULTS
from harness.schema.observation import Distances, Observation
from harness.schema.recipe import CANARY, Recipe
from harness.steps.base import Context, Parts, Step
from harness.steps.observe import about_model
from harness.system import files

if TYPE_CHECKING:
    from harness.analysis.logits import Logits

# llama-results aborts unless tokens times vocabulary size suits its alignment. Each of these adds a token.
_PADDING = "1a2b3c"
_MISALIGNED = "GGML_ASSERT(obj_new)"


def compare_logits(recipe: Recipe) -> Step:
    compares = recipe.witnesses.arithmetic != "off" and recipe.expected_offload != "none"
    return Step((NAME,), _run, (RESULTS,) if compares else ())


def _run(context: Context) -> Parts:
    run, distances = process_of(context.folder, RUN), Distances(tokens=0, phases={})
    if run and offload_of(run).devices and RESULTS in context.binaries.build.files:
        with context.progress.step("Comparing the logits with the CPU's"):
            distances = _distances(context) or distances
    context.folder.write(NAME, distances)
    yield None


def _distances(context: Context) -> Distances | None:
    from harness.analysis.logits import distance  # imports numpy
    from harness.models.canary import PROBE_TEXT

    text, reference = _reference(context, PROBE_TEXT if context.recipe.model.path == CANARY else TEXT)
    phases: dict[str, float | None] = {}
    for side in PHASES:
        if reference is None or (logits := _logits(context, side, text)) is None:
            return None
        phases[side] = distance(reference, logits)
    return Distances(tokens=0 if reference is None else len(reference), phases=phases)


def _reference(context: Context, text: str) -> tuple[str, Logits | None]:
    for character in _PADDING:
        logits = _logits(context, "cpu", text)
        if logits is not None or _MISALIGNED not in files.read_fact(context.folder.path(f"{NAME}-cpu.log")):
            return text, logits
        text += character
    return text, _logits(context, "cpu", text)


def _logits(context: Context, side: Side, text: str) -> Logits | None:
    name, model = f"{NAME}-{side}", context.model
    context.folder.path(f"{name}.log").unlink(missing_ok=True)
    arguments = logit_arguments(side, context.recipe, model.path, text, context.flags, context.flags_of(RESULTS))
    with TemporaryDirectory(prefix="llama-harness-") as folder:
        output = Path(folder, "logits.gguf")
        done = context.run([context.binaries.program(RESULTS), *arguments, "--output", output], f"{name}.log")
        status = None if done.stopped else done.status
        context.folder.write(
            name, Observation(program=RESULTS, status=status, **about_model(model, context.log_format))
        )
        return _read_logits(output) if done.ok and output.exists() else None


def _read_logits(path: Path) -> Logits:
    import numpy as np

    tensors = {tensor.name: tensor for tensor in read_header(path).tensors}
    values = np.fromfile(path, np.float32, tensors["logits"].bytes // 4, offset=tensors["logits"].offset)
    return values.reshape(tensors["tokens"].bytes // 4, -1)
