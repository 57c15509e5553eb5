"""Compare the GGUF's outputs with those of its original weights, on fixed texts."""

from functools import partial
from pathlib import PurePath

import numpy as np

from harness.checks import retrieval
from harness.checks.evidence import RUN
from harness.features.arithmetic.checks.plan import Batch, Case, Chunk
from harness.features.arithmetic.distances import divergence_from
from harness.features.arithmetic.probe import Request
from harness.features.arithmetic.sides import fixed_text, logits_on_the_cpu, why_no_probe
from harness.features.originals.checks.outputs import NAME
from harness.features.originals.original_outputs import NoOutputsError, original_outputs, pooling_of
from harness.models.derived import remembered
from harness.models.safetensors_folder import Weights, has_tensors
from harness.processes.context import Context
from harness.schema.model import Outputs, Workload
from harness.schema.observation import Observation

_TOKENS = 256
_TOKEN_TYPES = "the document's token type, which llama.cpp leaves out, so that its scores differ from transformers'"
_CODE = (
    "features/originals/outputs.py",
    "features/arithmetic/distances.py",
    "features/originals/original_outputs.py",
    "checks/retrieval.py",
    "models/scripts/run_original.py",
)


class IncomparableError(NoOutputsError):
    """No run of this model on this platform could be compared."""


def compare_outputs(context: Context, weights: Weights) -> Outputs:
    changing = [each for each in context.extras if each.role != "draft"]
    try:
        if not has_tensors(weights.files):
            raise IncomparableError("model.original has a tokenizer, and no weights")
        if changing and not context.workload.generates:
            raise IncomparableError(f"the {changing[0].role} changes the results")
        found = _of_tokens(context, weights) if context.workload.generates else _of_results(context, weights)
    except NoOutputsError as error:
        return Outputs(gap=str(error), is_comparable=not isinstance(error, IncomparableError))
    left = (*found.not_compared, *(f"the {each.role} {each.model.path.name}" for each in changing))
    return found.model_copy(update={"not_compared": left})


def _of_tokens(context: Context, weights: Weights) -> Outputs:
    """llama.cpp computes these on the CPU, so that the result is about the file and not about the device."""
    model, run = context.model, context.recipe.run
    count = min(_TOKENS, model.headers[0].number(f"{model.identity.architecture}.context_length") or _TOKENS)

    def compare() -> Outputs:
        if why := why_no_probe(context):
            raise IncomparableError(why)
        request = Request(fixed_text(), [Batch(NAME, (Chunk(0, 0, count),))], 1)
        with context.progress.step("Computing the logits of a fixed text"):
            computed = logits_on_the_cpu(context, Case(NAME, None, count), request)
        if isinstance(computed, str):
            raise NoOutputsError(computed)
        job = {"tokens": computed.tokens, "prompt": "Hi"}
        reference = original_outputs(weights, job, context.folder.path("original.log"), context.progress)
        kl_divergence, top_token = divergence_from(reference, computed.logits)
        is_finite = bool(np.isfinite(kl_divergence))
        return Outputs(
            count=count, kl_divergence=kl_divergence if is_finite else None, top_token=top_token, is_finite=is_finite
        )

    settings = run.model_dump(mode="json", exclude={"prompt", "tokens", "timeout", "seed"})
    libraries = {
        name: digest
        for name, digest in context.binaries.build.files.items()
        if PurePath(name).suffix or name == context.program
    }
    inputs = [model.identity.sha256, dict(weights.files), libraries, settings, context.workload, fixed_text()]
    return remembered(Outputs, inputs, _CODE, compare)


def _of_results(context: Context, weights: Weights) -> Outputs:
    seen = context.folder.read(RUN, Observation)
    assert seen
    assert seen.answers.results
    rows = [[each or 0 for each in row] for row in seen.answers.results.rows]
    compare = _of_scores if context.workload is Workload.RERANK else _of_embeddings
    return remembered(Outputs, [rows, dict(weights.files)], _CODE, partial(compare, context, weights, rows))


def _original(context: Context, weights: Weights, **job: object) -> list[list[float]]:
    rows: list[list[float]] = original_outputs(
        weights, job, context.folder.path("original.log"), context.progress
    ).tolist()
    return rows


def _of_embeddings(context: Context, weights: Weights, rows: list[list[float]]) -> Outputs:
    if any("_Dense/" in name for name in weights.files):
        raise IncomparableError(
            "the original has dense layers of sentence-transformers, which transformers does not run"
        )
    reference = _original(context, weights, texts=retrieval.TEXTS, pooling=pooling_of(weights))
    if len(reference[0]) != len(rows[0]):
        return Outputs(count=len(rows), cosine=0, rank_order=0)
    order = retrieval.rank_order(retrieval.similarities(reference), retrieval.similarities(rows))
    return Outputs(count=len(rows), cosine=min(map(retrieval.cosine, reference, rows)), rank_order=order)


def _of_scores(context: Context, weights: Weights, rows: list[list[float]]) -> Outputs:
    if "SequenceClassification" not in str(weights.config().get("architectures")):
        raise IncomparableError("the original scores with a prompt of its own, and has no classifier")
    (reference,), (found,) = _original(context, weights, query=retrieval.QUERY, documents=retrieval.DOCUMENTS), rows
    cosine = retrieval.cosine(retrieval.centred(reference), retrieval.centred(found))
    left = (_TOKEN_TYPES,) if weights.config().get("type_vocab_size", 1) != 1 else ()
    return Outputs(
        count=len(found), cosine=cosine, rank_order=retrieval.rank_order(reference, found), not_compared=left
    )
