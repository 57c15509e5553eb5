"""`server.chat`: whether the server answers the prompt, plain and streamed."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed
from harness.checks.placement.expectations import holds_words
from harness.parsers import server_answers as answers
from harness.parsers.server_answers import REQUESTS, Completion, Exchange
from harness.schema.recipe import CANARY, CANARY_NAME, CANARY_REPLY

NAME = "server.chat"


def check_chat(evidence: Evidence) -> Iterator[Outcome]:
    """Judge four requests that follow each other in requests.jsonl: /metrics, both completions, /metrics."""
    exchanges = evidence.parse(REQUESTS, answers.read_exchanges)
    start = next((index for index, each in enumerate(exchanges) if each.path == answers.CHAT), 0)
    if not start or len(exchanges) < start + 2:
        return
    before, plain, streamed, *later = exchanges[start - 1 :]
    count = _counted(before)
    is_counted = count is not None and count < answers.MOST_EXACT
    if is_counted and not later:
        return
    replies = {
        "plain": answers.read_completion(plain.answer, stream=False),
        "streamed": answers.read_completion(streamed.answer, stream=True),
    }
    if wrong := next(filter(None, (_judge_reply(evidence, how, reply) for how, reply in replies.items())), None):
        yield wrong
    elif is_counted and not (_counted(later[0]) or 0) > (count or 0):
        hint = "Check that one server is behind this URL."
        yield failed(NAME, "output", "/metrics did not count the tokens that were generated", hint)
    else:
        metrics = "/metrics counted them" if is_counted else "/metrics is off, or too coarse"
        text = replies["streamed"].text or replies["streamed"].thinking
        yield passed(NAME, f"plain and streamed: {text!r:.80}; {metrics}")


def _judge_reply(evidence: Evidence, how: str, reply: Completion) -> Outcome | None:
    recipe = recipe_of(evidence)
    if not (reply.finish_reason and (reply.text or reply.thinking)):
        return failed(NAME, "output", f"the {how} completion has no text, or no end", f"See {REQUESTS}.")
    wanted = (CANARY_REPLY if _serves_the_canary(evidence) else None, recipe.expect.reply)
    if lacking := [words for words in wanted if words and not holds_words(reply.text, words)]:
        hint = "Check the prompt and expect.reply. A model that thinks first needs more run.tokens."
        return failed(NAME, "output", f"the {how} reply {reply.text!r:.120} lacks {lacking[0]!r}", hint)
    return None


def _serves_the_canary(evidence: Evidence) -> bool:
    """Without --model, `check-server` has the canary in its settings, and the server's model in its record."""
    record = evidence.record
    if not (record.model and recipe_of(evidence).model.path == CANARY):
        return False
    return record.evidence_format < 6 or record.model.declared.get("general.name") == CANARY_NAME


def _counted(exchange: Exchange) -> float | None:
    is_count = exchange.path == answers.METRICS and exchange.status == 200
    return answers.read_tokens_counted(exchange.answer) if is_count else None
