"""`outputs`: whether the GGUF computes what its original weights compute, within what its quantization explains."""

import re
from collections.abc import Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, confirmed, contradicted, unavailable, undecided
from harness.schema.model import Outputs
from harness.schema.recipe import OutputLimits

NAME = "outputs"

_LIMITS = {
    # bits: KL divergence, top token, cosine, rank order
    16: (0.01, 0.9, 0.995, 0.95),
    8: (0.03, 0.85, 0.99, 0.95),
    6: (0.08, 0.8, 0.98, 0.9),
    5: (0.2, 0.7, 0.97, 0.9),
    4: (0.5, 0.55, 0.94, 0.85),
    3: (1.2, 0.4, 0.88, 0.8),
    2: (2.5, 0.25, 0.75, 0.7),
    1: (5.0, 0.1, 0.5, 0.6),
}
_WORDS = {
    "kl_divergence": "KL divergence",
    "top_token": "top-token agreement",
    "cosine": "cosine",
    "rank_order": "rank order",
}


def default_limits(quantization: str | None) -> OutputLimits:
    """The number in a type's name is about its bits for a weight."""
    named = re.search(r"\d+", quantization or "")
    bits = max((each for each in _LIMITS if each <= int(named[0])), default=1) if named else 4
    return OutputLimits(**dict(zip(_WORDS, _LIMITS[bits], strict=True)))


def check_outputs(evidence: Evidence) -> Iterator[Outcome]:
    if (found := evidence.read(NAME, Outputs)) and (model := evidence.record.model):
        own = recipe_of(evidence).model.limits.model_dump(exclude_none=True)
        yield judge_outputs(found, default_limits(model.quantization).model_copy(update=own))


def judge_outputs(found: Outputs, limits: OutputLimits) -> Outcome:
    if found.gap and found.is_comparable:
        return undecided(
            NAME, f"not compared with the original: {found.gap}. To pass without, set witnesses.outputs=off"
        )
    if found.gap:
        return unavailable(NAME, f"not compared with the original, because {found.gap}")
    if not found.is_finite:
        return contradicted(NAME, "output", "the logits hold NaN or infinity", "Try a wider type, such as BF16.")
    figures = {key: (value, getattr(limits, key)) for key in _WORDS if (value := getattr(found, key)) is not None}
    shown = ", ".join(f"{_WORDS[key]} {value:.4g} (limit {limit:g})" for key, (value, limit) in figures.items())
    inputs = f"{found.count} {'texts' if found.kl_divergence is None else 'tokens'}"
    if beyond := [
        key for key, (value, limit) in figures.items() if (value > limit if key == "kl_divergence" else value < limit)
    ]:
        hint = (
            "Look for a part that the conversion left out, and for arguments that change the model, such as "
            f"--rope-freq-base. Otherwise use a larger type, or accept the loss with model.limits.{beyond[0]}."
        )
        return contradicted(NAME, "output", f"the outputs are not the original's: on {inputs}, {shown}", hint)
    if not figures:
        raise ValueError("no outputs were compared")
    left = f"; not compared: {', '.join(found.not_compared)}" if found.not_compared else ""
    return confirmed(NAME, f"as the original's on {inputs}: {shown}{left}")
