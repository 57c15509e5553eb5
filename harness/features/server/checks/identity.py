"""`server.identity`: whether a server shows the model and the build that it should."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence, target_of
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.features.server.checks.score import check_score, score_so_far
from harness.schema.model import ModelIdentity
from harness.schema.server import Identity

NAME = "server.identity"


def check_identity(evidence: Evidence) -> Iterator[Outcome]:
    if (seen := evidence.read(NAME, Identity)) is None:
        return
    asked = target_of(evidence) or evidence.record.source
    outcome = judge_identity(seen, evidence.record.model, asked.commit if asked else None)
    if seen.changed_path and not outcome.failure:
        yield changed_since_start(NAME, seen.changed_path)
    else:
        yield outcome if seen.sha256 else unless_excused(evidence, outcome)


def unless_excused(evidence: Evidence, outcome: Outcome) -> Outcome:
    """A file on another host cannot be hashed. Only its answers can stand for it, or the user's word."""
    target, name, detail = target_of(evidence), outcome.check.name, outcome.check.detail
    if not target or outcome.check.status != "inconclusive":
        return outcome
    score = score_so_far(evidence)
    is_scored = (
        evidence.record.model
        and score
        and score.right
        and any(each.check.status == "pass" for each in check_score(evidence))
    )
    if is_scored or not target.needs_identity:
        return unavailable(
            name, f"{detail}; {'it passed the held-out set' if is_scored else 'waived by --no-identity'}"
        )
    return undecided(name, f"{detail}. Check on the server's host, or add a held-out set or --no-identity")


def judge_identity(seen: Identity, model: ModelIdentity | None, commit: str | None) -> Outcome:
    build = seen.build_info or "unknown"
    shown = f"the server reports model {seen.model_path} and build {build}"
    built_from = seen.build_info.rpartition("-")[2]
    if commit and seen.meta is None:
        return undecided(
            NAME, "llama-cpp-python's server does not tell its commit: give --wheel or --python, not a pin"
        )
    if commit and not (len(built_from) >= 7 and commit.startswith(built_from)):
        summary = f"the server is build {build}, not commit {commit[:12]}"
        return failed(NAME, "runtime-environment", summary, "Check the URL, or give the server's own --pin.")
    if model is None:
        return undecided(NAME, f"{shown}; pass --model to check that it is the right file")
    if why := _difference(seen, model):
        summary = f"the server serves {seen.model_path}, which is not {model.filename}: {why}"
        return failed(NAME, "model-file", summary, "Check the URL and its port, and the server's -m.")
    if seen.sha256:
        return passed(NAME, f"{shown}; that file has the model's hash")
    # A fine-tuned model has the sizes of its base, and often its name.
    sizes = "tells nothing more of it" if seen.meta is None else "that has the model's sizes"
    return undecided(NAME, f"{shown}, and {sizes}, but it cannot be hashed from here")


def _difference(seen: Identity, model: ModelIdentity) -> str | None:
    if seen.sha256 is not None:
        return None if seen.sha256 == model.sha256 else "its hash differs"
    if seen.meta is None:
        return None
    if model.tokenizer.vocab_size not in (None, seen.meta.n_vocab):
        return f"it has {seen.meta.n_vocab} tokens, not {model.tokenizer.vocab_size}"
    if seen.meta.size != seen.tensor_bytes:
        return f"its tensors have {seen.meta.size:,} bytes, not {seen.tensor_bytes or 0:,}"
    return None


def changed_since_start(name: str, path: str) -> Outcome:
    return undecided(name, f"{path} has changed since the server started, so it may serve another file: restart it")
