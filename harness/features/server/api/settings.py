"""The requests that are held against how the server was started: its draft and its pooling."""

from harness.features.server.checks.draft import speculates
from harness.features.server.session import Session
from harness.llama_flags import DRAFT, Flag
from harness.parsers.server_answers import COMPLETION, read_drafting
from harness.processes.requests import embed_together
from harness.schema.server_api import Drafting, Vectors

_POOLING = Flag("--pooling", "tunes")
_DRAFT = DRAFT._replace(spellings=f"{DRAFT.spellings} --spec-draft-hf --hf-repo-draft -hfd -hfrd")
_POOLING_TYPES = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_DRAFT_TOKENS = 32
# A draft may keep quiet unless it is sure, and n-grams unless the text repeats itself.
_PROMPTS = (
    "Explain in two sentences why the sky is blue.",
    "Go on with this list: " + "one two three four five six seven eight nine ten " * 4,
)


def count_drafts(session: Session) -> Drafting:
    is_named = any(each.role == "draft" for each in session.extras)
    has_model = is_named or bool(session.values_of(_DRAFT))
    seen = _generate(session, _PROMPTS[0], 2).model_copy(update={"has_draft_model": has_model})
    if not speculates(seen):
        return seen
    counts = [_generate(session, prompt, _DRAFT_TOKENS) for prompt in _PROMPTS]
    if not any(each.drafted for each in counts):  # the model may have ended at once
        counts = [_generate(session, _PROMPTS[-1], _DRAFT_TOKENS, ignore_eos=True)]
    sums = {"drafted": sum(each.drafted for each in counts), "accepted": sum(each.accepted for each in counts)}
    return seen.model_copy(update=sums)


def _generate(session: Session, prompt: str, tokens: int, ignore_eos: bool = False) -> Drafting:
    if session.workload.uses_template:
        prompt = session.endpoint.apply_template([{"role": "user", "content": prompt}])
    body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": ignore_eos}
    return read_drafting(session.endpoint.text(COMPLETION, body))


def ask_vectors(session: Session) -> Vectors:
    def number(key: str) -> int | None:
        model = session.model
        return model.headers[0].number(f"{model.identity.architecture}.{key}") if model else None

    return Vectors(
        results=embed_together(session.endpoint),
        size=number("embedding_length_out") or number("embedding_length"),
        pooling=_POOLING_TYPES.get(number("pooling_type") or 0),
        served_pooling=next(reversed(session.values_of(_POOLING)), None),
        are_arguments_known=session.pid is not None,
    )
