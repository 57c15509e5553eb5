"""`server.embedding`: whether /v1/embeddings gives the model's own vectors."""

from collections.abc import Iterator

from harness.checks import retrieval
from harness.checks.answers import judge_results
from harness.checks.evidence import RUN, Evidence
from harness.checks.outcome import Outcome, failed, passed, unavailable, worst
from harness.schema.model import Results, Workload
from harness.schema.observation import Observation
from harness.schema.server import Served
from harness.schema.server_api import Vectors

# Another batch size or kernel moves a quantized model's vectors far less than this.
_LEAST_COSINE = 0.99


def check_embeddings(name: str, served: Served, evidence: Evidence) -> Iterator[Outcome]:
    if (seen := served.vectors) is None:
        return
    run = evidence.read(RUN, Observation)
    others = {"/embeddings": served.answers.results, "the verified run": run.answers.results if run else None}
    forms = (judge_results(name, each, Workload.EMBEDDING) for each in (served.answers.results, seen.results) if each)
    yield worst(forms) or _judge(name, seen, {whose: each for whose, each in others.items() if each})


def _judge(name: str, seen: Vectors, others: dict[str, Results]) -> Outcome:
    pooling = seen.served_pooling if seen.results else "none"
    if seen.pooling and pooling not in (None, seen.pooling):
        summary = f"the server's pooling is {pooling}, and the model was made for {seen.pooling}"
        return failed(name, "output", summary, "Start the server without --pooling, so that it uses the GGUF's.")
    if seen.results is None:
        return unavailable(name, "without a --pooling, only /embeddings answers, with a vector for each token")
    size = len(seen.results.rows[0])
    if seen.size not in (None, size):
        summary = f"/v1/embeddings gives vectors of {size} dimensions, and the model has {seen.size}"
        return failed(name, "output", summary, "Suspect a proxy in front of the server.")
    for whose, other in others.items():
        if (cosine := _least_cosine(seen.results, other)) < _LEAST_COSINE:
            summary = f"the vectors of /v1/embeddings differ from those of {whose}: their cosine is {cosine:.3f}"
            return failed(name, "output", summary, "Compare the server's arguments with the run's, --pooling first.")
    unseen = "" if seen.are_arguments_known else "; the server's --pooling cannot be seen from here"
    detail = f"{len(seen.results.rows)} texts gave different embeddings of {size} dimensions"
    return passed(name, f"{detail}, which agree with {' and '.join(others)}{unseen}")


def _least_cosine(ours: Results, theirs: Results) -> float:
    if list(map(len, ours.rows)) != list(map(len, theirs.rows)):
        return 0
    pairs = zip(ours.rows, theirs.rows, strict=True)
    return min(retrieval.cosine([x or 0 for x in a], [y or 0 for y in b]) for a, b in pairs)
