"""Have llama.cpp write a small model of each architecture, and compare as many as there is time for."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.features.arithmetic.checks.architectures import NAME, why_not_run
from harness.features.arithmetic.checks.plan import QUICK, Case
from harness.features.arithmetic.compare import Comparer
from harness.models.derived import need_room
from harness.models.header import read_header
from harness.processes.context import Context
from harness.schema.build import ARCHITECTURES
from harness.schema.observation import ComparedCase, ComparedLogits

_ROOM = 1 << 30


def compare_architectures(context: Context, device: str) -> ComparedLogits:
    if not context.binaries.has(ARCHITECTURES):
        return ComparedLogits(cases=(ComparedCase(name=NAME, method=None, gap=f"this build has no {ARCHITECTURES}"),))
    with TemporaryDirectory(prefix="llama-harness-") as name:
        need_room(folder := Path(name), _ROOM, "A model of each architecture", "TMPDIR")
        with context.progress.step("Writing a model of each architecture"):
            done = context.run([*context.binaries.command(ARCHITECTURES), "-s", "1", "-o", folder], f"{NAME}.log")
        paths = in_order(sorted(folder.glob("*.gguf")), context.model.identity.architecture) if done.ok else []
        cases = tuple(_compared(context, device, paths))
    return ComparedLogits(cases=cases, not_reached=tuple(path.stem for path in paths[len(cases) :]))


def _compared(context: Context, device: str, paths: Sequence[Path]) -> Iterator[ComparedCase]:
    comparer, seconds = Comparer(context, device), context.recipe.witnesses.architecture_seconds
    deadline, has_compared = time.monotonic() + seconds, False
    with context.progress.step(f"Comparing {device} with the CPU on each architecture, for {seconds} s"):
        for path in paths:
            case = Case(path.stem, None, QUICK.prompt, is_brief=True, device=device, against="cpu", path=path)
            yield (found := comparer.compare(case))
            if not why_not_run(context.folder, found):
                if found.gap or comparer.has_failed(found):
                    return
                has_compared = True
            if has_compared and time.monotonic() > deadline:
                return


def in_order(paths: Sequence[Path], first: str | None) -> list[Path]:
    """After the architecture `first`, each model has the most kinds of tensor that no earlier one has."""
    kinds = {path: {re.sub(r"\d+", "", each.name) for each in read_header(path).tensors} for path in paths}
    ordered: list[Path] = []
    while kinds:
        ordered.append(max(kinds, key=lambda path: (path.stem.rpartition("-")[0] == first, len(kinds[path]))))
        seen = kinds.pop(ordered[-1])
        kinds = {path: names - seen for path, names in kinds.items()}
    return ordered
