"""The runs behind the arithmetic witness: the same text's logits on the CPU, and twice on the device."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from harness.checks.arithmetic import NAME, Distances, Logits, distance, judge_arithmetic
from harness.checks.outcome import Outcome, unavailable
from harness.checks.placement.from_log import judge_placement
from harness.checks.process import judge_crash
from harness.models.canary import PROBE_TEXT
from harness.models.gguf_file import Model
from harness.models.header import read_header
from harness.parsers.llama_log import read_facts
from harness.programs.llama_results import TEXT, Side, logit_arguments
from harness.schema.build import RESULTS
from harness.schema.offload import Offload
from harness.schema.recipe import CANARY, Recipe
from harness.steps.run_model import Rig, tensor_table
from harness.system import files, logfile, process

# llama-results aborts unless tokens times vocabulary size suits its alignment. Each of these adds a token.
_PADDING = "1a2b3c"
_MISALIGNED = "GGML_ASSERT(obj_new)"
_DEVICE_SIDES: tuple[Side, ...] = ("prompt", "decode")


class _NoLogitsError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def compare_with_cpu(recipe: Recipe, model: Model, offload: Offload, rig: Rig) -> Outcome:
    if not offload.devices:
        return unavailable(NAME, "the model ran on the CPU, so there is nothing to compare")
    if RESULTS not in rig.binaries.build.files:
        return unavailable(NAME, f"this llama.cpp has no {RESULTS}")
    runs = _Runs(recipe, model, rig)
    try:
        text, reference = runs.reference(PROBE_TEXT if recipe.model.path == CANARY else TEXT)
        errors = {side: distance(reference, runs.logits(side, text, offload.placement)) for side in _DEVICE_SIDES}
    except _NoLogitsError as error:
        return error.outcome
    distances = Distances.model_validate({"tokens": len(reference), "phases": errors})
    files.write_text(rig.folder / "arithmetic.observed.json", distances.model_dump_json(indent=1))
    return judge_arithmetic(distances, recipe.witnesses.tolerance)


@dataclass(frozen=True)
class _Runs:
    recipe: Recipe
    model: Model
    rig: Rig

    def reference(self, text: str) -> tuple[str, Logits]:
        for character in _PADDING:
            try:
                return text, self.logits("cpu", text, "none")
            except _NoLogitsError:
                if _MISALIGNED not in files.read_fact(self.rig.folder / "arithmetic-cpu.log"):
                    raise
            text += character
        return text, self.logits("cpu", text, "none")

    def logits(self, side: Side, text: str, placement: str) -> Logits:
        """One run. Its own log must show `placement`, or the CPU could be compared with itself."""
        rig, log = self.rig, self.rig.folder / f"arithmetic-{side}.log"
        log.unlink(missing_ok=True)
        arguments = logit_arguments(side, self.recipe, self.model.path, text, rig.flags, rig.flags_of(RESULTS))
        with TemporaryDirectory(prefix="llama-harness-") as folder:
            output = Path(folder, "logits.gguf")
            argv: process.Argv = [rig.binaries.program(RESULTS), *arguments, "--output", output]
            done = process.run(argv, env=rig.box.env, cwd=rig.box.cwd, timeout=self.recipe.run.timeout, log=log)
            facts = read_facts(logfile.from_file(log), rig.log_format)
            if side != "cpu" and not done.stopped and (crash := judge_crash(NAME, RESULTS, done.status, facts)):
                raise _NoLogitsError(crash)
            if not done.ok or not output.exists():
                ending = "it ran out of time" if done.stopped else f"it ended with status {done.status}"
                why = facts.failure.summary if facts.failure else ending
                raise _NoLogitsError(unavailable(NAME, f"{RESULTS} gave no logits: {why}; see {log.name}"))
            if (found := judge_placement(facts, tensor_table(self.model)).placement) != placement:
                raise _NoLogitsError(unavailable(NAME, f"{log.name} shows placement {found}, not {placement}"))
            return _read_logits(output)


def _read_logits(path: Path) -> Logits:
    tensors = {tensor.name: tensor for tensor in read_header(path).tensors}
    values = np.fromfile(path, np.float32, tensors["logits"].bytes // 4, offset=tensors["logits"].offset)
    return values.reshape(tensors["tokens"].bytes // 4, -1)
