"""`weights`: whether every weight is a number, and is the original's within the error that its type explains."""

import re
from collections.abc import Iterator, Sequence

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, undecided, worst
from harness.schema.model import Comparison, ExaminedWeights, FileWeights, ModelIdentity, TensorError
from harness.schema.recipe import ModelSettings

NAME = "weights"

_ERRORS = {
    **{"F32": 2.5e-7, "F16": 2.5e-7, "BF16": 8e-6, "Q8_0": 5e-6, "Q6_K": 5.5e-5},
    **{"Q5_0": 3.2e-4, "Q5_1": 2.5e-4, "Q5_K": 2.3e-4, "Q4_0": 1.3e-3, "Q4_1": 1.1e-3, "Q4_K": 9e-4},
    **{"IQ4_NL": 1e-3, "IQ4_XS": 1e-3, "MXFP4": 2.4e-3, "NVFP4": 2.4e-3},
    **{"Q3_K": 4e-3, "IQ3_S": 4.8e-3, "IQ3_XXS": 7.9e-3, "Q2_K": 0.015, "IQ2_S": 0.012, "IQ2_XS": 0.018},
    **{"IQ2_XXS": 0.023, "IQ1_M": 0.059, "IQ1_S": 0.047, "TQ1_0": 0.11, "TQ2_0": 0.11},
}
"""The mean error of each type for normally distributed weights. Real tensors are within a few percent of it."""
_MARGINS = {False: (2, 4), True: (6, 25)}
"""For the mean and the worst stretch. An importance matrix allows larger errors in the weights that matter less."""
_CEILING = 0.15
"""Unrelated weights have an error of about 0.36."""
HAS_A_ROW_FOR_EACH_TOKEN = re.compile(r"token_embd|^output\.")  # those of unused tokens may be zero
_NAMED = 5
_AGAIN = "Download or copy the file again, and compare its hash with the publisher's."


def check_weights(evidence: Evidence) -> Iterator[Outcome]:
    if examined := evidence.read(NAME, ExaminedWeights):
        record = evidence.record
        models = [*filter(None, [record.model]), *(each.identity for each in record.extra_models)]
        yield judge_weights(examined, recipe_of(evidence).model, models)


def judge_weights(examined: ExaminedWeights, settings: ModelSettings, models: Sequence[ModelIdentity]) -> Outcome:
    """`models` are the identities of the files, with the model first."""
    extras = (settings.projector, settings.draft, *settings.adapters, *settings.control_vectors)
    hashes = {each.sha256 for each in (settings, *extras) if each}
    vouched = {
        each.filename
        for each in models
        if each.sha256 in hashes or any(step.step in ("download", "convert") for step in each.lineage)
    }
    outcomes = [_judge_file(each, each.filename in vouched) for each in examined.files]
    if against := worst([*outcomes, *(judge_named_hash(settings, each) for each in models[:1])]):
        return against
    lacking = "; model.original has no weights to compare with" * examined.original_lacks_weights
    return passed(NAME, "; ".join(each.check.detail for each in outcomes) + lacking)


def judge_named_hash(settings: ModelSettings, model: ModelIdentity) -> Outcome | None:
    if not (model.shards and settings.sha256 == model.shards[0].sha256 != model.sha256):
        return None
    return undecided(
        NAME, f"model.sha256 is the first shard's, and leaves the others unchecked: set it to {model.sha256}"
    )


def _judge_file(found: FileWeights, is_vouched_for: bool) -> Outcome:
    if found.not_finite:
        return failed(
            NAME, "model-file", f"{found.filename} has NaN or infinity in {_listed(found.not_finite)}", _AGAIN
        )
    if why := found.why_not_compared:
        return undecided(NAME, f"{found.filename} could not be compared with model.original: {why}")
    if found.comparison:
        return _judge_comparison(found, found.comparison)
    odd = [each for each in found.zero_runs if not (is_vouched_for or HAS_A_ROW_FOR_EACH_TOKEN.search(each.tensor))]
    if longest := max(odd, key=lambda run: run.bytes, default=None):
        return undecided(
            NAME,
            f"{found.filename} has {longest.bytes / 2**20:.1f} MiB of zeroes in {longest.tensor}, as a damaged "
            "download has. If it is whole, give the publisher's hash as model.sha256, or the weights as model.original",
        )
    zeroes = f", and {len(found.zero_runs)} have long runs of zeroes" if found.zero_runs else ""
    return passed(NAME, f"the {found.tensors} tensors of {found.filename} are finite{zeroes}")


def _judge_comparison(found: FileWeights, compared: Comparison) -> Outcome:
    known = [each for each in compared.errors if each.type in _ERRORS or not each.worst]
    wrong = sorted(
        (each for each in known if excess(each, compared.has_imatrix) > 1),
        key=lambda each: -excess(each, compared.has_imatrix),
    )
    problems = list(compared.differences[:_NAMED])
    if wrong:
        problems.append(
            f"{len(wrong)} of {len(compared.errors)} tensors differ by more than their type explains: "
            f"{_listed([each.name for each in wrong])}; the worst is {wrong[0].type}, near byte {wrong[0].worst_at:,}"
        )
    if problems:
        return failed(
            NAME,
            "model-file",
            f"{found.filename} is not its original: {'; '.join(problems)}",
            _hint(compared, len(wrong)),
        )
    if left := [*compared.not_compared, *(each.name for each in compared.errors if each not in known)]:
        return undecided(
            NAME, f"in {found.filename}, the types or names of {_listed(left)} could not be compared with the original"
        )
    detail = f"the {len(known)} tensors of {found.filename} are the original's, within the errors of their types"
    if compared.one_sided:
        detail += f"; not compared, since only one of the files has them: {_listed(compared.one_sided)}"
    return passed(NAME, detail)


def excess(error: TensorError, has_imatrix: bool) -> float:
    """Return how much of what is allowed a tensor's error uses up. Above 1, it is too large."""
    if not error.worst:
        return 0
    mean, most = (min(_ERRORS[error.type] * margin, _CEILING) for margin in _MARGINS[has_imatrix])
    return max(error.mean / mean, error.worst / most)


def _hint(compared: Comparison, wrong: int) -> str:
    if wrong > len(compared.errors) / 4:
        return "It was made from other weights, such as the base model or another revision, or was quantized twice."
    if "it lacks cls.weight" in compared.differences:
        return "llama.cpp's converter drops a BERT reranker's pooler. `llama-harness model` converts it and keeps that."
    return _AGAIN if wrong else "Convert it again. If it was changed on purpose, unset model.original."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
