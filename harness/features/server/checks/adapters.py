"""`server.adapters`: whether a server applies the LoRA adapters that the recipe names, and no others."""

import math
from collections.abc import Iterator

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, undecided, worst
from harness.features.server.checks.identity import changed_since_start, unless_excused
from harness.schema.server import Adapters

NAME = "server.adapters"


def check_adapters(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, Adapters)) and (outcome := judge_adapters(seen)):
        yield unless_excused(evidence, outcome) if None in seen.named.values() and not _has_a_doubt(seen) else outcome


def _has_a_doubt(seen: Adapters) -> bool:
    """Whether anything but a missing hash speaks against them."""
    return bool(worst([judge_adapters(seen.model_copy(update={"named": dict.fromkeys(seen.named, "")}))]))


def has_no_adapters(evidence: Evidence) -> bool:
    """Whether the server was asked, and no adapter is applied or wanted."""
    seen = evidence.read(NAME, Adapters)
    return seen is not None and judge_adapters(seen) is None


def judge_adapters(seen: Adapters) -> Outcome | None:
    if seen.loaded is None:
        return undecided(NAME, "without /lora-adapters, nothing shows whether an adapter is applied")
    if seen.changed_path:
        return changed_since_start(NAME, seen.changed_path)
    scales = {each.path: each.scale for each in seen.loaded if each.scale}
    if unnamed := [path for path in scales if path not in seen.named]:
        summary = f"the server applies the LoRA adapter {unnamed[0]}, which the recipe does not name"
        return failed(NAME, "model-file", summary, "Start it without, or name it in model.adapters.")
    if missing := [path for path in seen.named if all(each.path != path for each in seen.loaded)]:
        summary = f"the server has not loaded the LoRA adapter {missing[0]}"
        return failed(NAME, "model-file", summary, "Check the URL, and the server's --lora.")
    if idle := [path for path in seen.named if path not in scales]:
        return undecided(NAME, f"{idle[0]} has the scale 0, so these checks run without it")
    for path, wanted in seen.scales.items():
        if not math.isclose(scales[path], wanted, rel_tol=1e-5):
            summary = f"the server applies {path} at scale {scales[path]:g}, and the recipe wants {wanted:g}"
            return failed(
                NAME, "model-file", summary, "Check its --lora-scaled. A POST to /lora-adapters changes it too."
            )
    if absent := [path for path, digest in seen.named.items() if digest is None]:
        return undecided(NAME, f"the server's {absent[0]} cannot be hashed from here")
    applied = ", ".join(f"{path} at scale {scale:g}" for path, scale in scales.items())
    return passed(NAME, f"the server applies {applied}") if scales else None
