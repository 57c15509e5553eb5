"""Changes in what a model is given and what it gives, and in the memory that this takes."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean

from harness.checks.retrieval import cosine
from harness.schema.upgrade import Answers, Change, Reply, Side, Tokenized

# Quantized weights round their activations too, each kernel in its own way.
_MOST_DIVERGENCE, _MOST_UNQUANTIZED = 0.03, 0.002
_UNQUANTIZED = ("F32", "F16", "BF16")
_LEAST_PROBABILITY = 1e-4
_MOST_VECTOR_ERROR, _MOST_SCORE_ERROR = 0.1, 0.15
_CHANCE = 0.025
_MARGIN, _LEAST_BYTES = 0.1, 64 << 20


def _answers(*sides: Side) -> Iterator[Answers]:
    return (side.answers or Answers() for side in sides)


def token_changes(a: Side, b: Side) -> Iterator[Change]:
    old, new = _answers(a, b)
    differing = _differing(old.tokens, new.tokens)
    is_mended = _is_mended(differing)
    for name, (ours, theirs) in differing.items():
        summary = f"the tokens of {name!r} differ{', and those of B are the original ones' * is_mended}"
        hint = "The model would get other tokens than it did. model.original shows which side is right."
        yield Change(
            name=f"tokens.{name}", summary=summary, blocks=not is_mended, hint=hint, a=str(ours.ids), b=str(theirs.ids)
        )
    prompts = {
        name: pair
        for name, pair in _differing(old.prompts, new.prompts).items()
        if pair[0].text != pair[1].text or not differing
    }
    is_mended = _is_mended(prompts)
    for name, (ours, theirs) in prompts.items():
        summary = f"the prompt ({name}) differs{', and that of B is what the template gives' * is_mended}"
        hint = "compare.html has both prompts."
        yield Change(
            name=f"tokens.prompt {name}", summary=summary, blocks=not is_mended, hint=hint, a=ours.text, b=theirs.text
        )


def _differing(old: Mapping[str, Tokenized], new: Mapping[str, Tokenized]) -> dict[str, tuple[Tokenized, Tokenized]]:
    return {name: (old[name], new[name]) for name in old if name in new and old[name].ids != new[name].ids}


def _is_mended(differing: Mapping[str, tuple[Tokenized, Tokenized]]) -> bool:
    """The original's answer is known only for the probes. They vouch for the user's rows."""
    known = [(ours.is_original, theirs.is_original) for ours, theirs in differing.values()]
    return set(known) - {(None, None)} == {(False, True)}


def logit_changes(a: Side, b: Side) -> Iterator[Change]:
    old, new = _answers(a, b)
    pairs = [(likely, new.likely.get(length)) for length, likely in old.likely.items()]
    if not (both := [(ours, theirs) for ours, theirs in pairs if theirs]):
        return
    divergence = fmean(_divergence(*pair) for pair in both)
    same = fmean(max(ours, key=ours.__getitem__) == max(theirs, key=theirs.__getitem__) for ours, theirs in both)
    limit = (
        _MOST_UNQUANTIZED
        if a.quantization in _UNQUANTIZED and a.offload.backend == b.offload.backend
        else _MOST_DIVERGENCE
    )
    verdict = "by more than rounding" if divergence > limit else "only by rounding"
    figures = f"KL divergence {divergence:.2g} (limit {limit:g}), and {same:.0%} of {len(both)} top tokens are equal"
    summary = f"the logits differ {verdict}: {figures}"
    if divergence or same < 1:
        hint = "`verify --deep` with model.original shows which side is nearer to the original."
        yield Change(name="logits", summary=summary, blocks=divergence > limit, hint=hint)


def _divergence(ours: Mapping[int, float], theirs: Mapping[int, float]) -> float:
    """A server lists only the likeliest tokens. One that B leaves out is at most as likely as its last."""
    last = min(theirs.values())
    pairs = [(p, theirs.get(token, min(p, last))) for token, p in ours.items()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    floored = ((max(p, _LEAST_PROBABILITY), max(q, _LEAST_PROBABILITY)) for p, q in pairs)
    return sum(p * math.log(p / q) - p + q for p, q in floored)


def vector_changes(a: Side, b: Side) -> Iterator[Change]:
    old, new = ([[value or 0 for value in row] for row in each.vectors] for each in _answers(a, b))
    hint = "Compute again what you have stored." if not a.ranks else "Check any threshold on the scores."
    if list(map(len, old)) != list(map(len, new)):
        yield Change(name="embeddings", summary="the vectors have another size", blocks=True, hint=hint)
        return
    if a.ranks:
        (ours,), (theirs,) = old, new
        error = max(abs(x - y) for x, y in zip(ours, theirs, strict=True)) / (max(ours) - min(ours) or 1)
        summary = f"the scores differ by up to {error:.1%} of their range"
    else:
        error = max(math.dist(x, y) / (math.hypot(*x) or 1) for x, y in zip(old, new, strict=True))
        summary = (
            f"the vectors differ by up to {error:.1%} of their length, at a cosine of {min(map(cosine, old, new)):.4f}"
        )
    if error:
        yield Change(
            name="embeddings",
            summary=summary,
            blocks=error > (_MOST_SCORE_ERROR if a.ranks else _MOST_VECTOR_ERROR),
            hint=hint,
        )


def paired_replies(a: Answers, b: Answers) -> dict[str, tuple[Reply, Reply]]:
    old, new = a.replies, b.replies
    return {name: (old[name], new[name]) for name in old if name in new and old[name].question == new[name].question}


def reply_changes(a: Side, b: Side) -> Iterator[Change]:
    pairs = paired_replies(*_answers(a, b))
    lost, won = (sum((x.right, y.right) == way for x, y in pairs.values()) for way in ((True, False), (False, True)))
    if lost or won:
        # McNemar's exact test: if B is as good as A, each row that changed is as likely to be won as lost.
        chance = sum(math.comb(lost + won, each) for each in range(won + 1)) / 2 ** (lost + won)
        summary = (
            f"of {len(pairs)} rows B loses {lost} and wins {won}; chance alone does that or worse with p = {chance:.2g}"
        )
        yield Change(
            name="held_out.score", summary=summary, blocks=chance < _CHANCE, hint="compare.html has the replies."
        )
    for name, (x, y) in pairs.items():
        if y.error and not x.error:
            yield Change(
                name=f"held_out.{name}", summary=f"{name} fails on B: {y.error}", blocks=True, hint="Read b.log."
            )
        elif x.text != y.text:
            turn = {(True, False): ", and is now wrong", (False, True): ", and is now right"}.get(
                (bool(x.right), bool(y.right)), ""
            )
            yield Change(
                name=f"held_out.{name}", summary=f"the reply to {x.question!r:.80} differs{turn}", a=x.text, b=y.text
            )


def memory_changes(a: Side, b: Side) -> Iterator[Change]:
    before, after = (sum(device.weight_bytes for device in side.offload.devices) for side in (a, b))
    has_left = a.offload.kv_cache == "device" and b.offload.kv_cache in ("host", "mixed")
    if after < 0.99 * before or has_left:
        summary = f"B offloads less: {_mib(after)} of weights, from {_mib(before)}{', and less KV cache' * has_left}"
        yield Change(
            name="memory.offload",
            summary=summary,
            blocks=True,
            hint="Look at -ngl and --fit, and at what else B puts on the device.",
        )
    old, new = _answers(a, b)
    figures = {
        "host": (old.host_bytes, new.host_bytes, a.offload.host_bytes or 0),
        "device": (old.device_bytes, new.device_bytes, 0),
    }
    for place, (ours, theirs, weights) in figures.items():
        if ours and theirs and abs(theirs - ours) > max(_LEAST_BYTES, _MARGIN * (ours + weights)):
            summary = f"B needs {_mib(theirs + weights)} of {place} memory, and A {_mib(ours + weights)}"
            yield Change(
                name=f"memory.{place}", summary=summary, blocks=theirs > ours, hint="a.log and b.log list the buffers."
            )


def _mib(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"
