"""Whether the model gave the reply that the recipe expects."""

from harness.checks.evidence import Process
from harness.checks.outcome import Outcome, failed, failed_with, passed
from harness.checks.placement.expectations import holds_words
from harness.schema.recipe import CANARY, CANARY_REPLY, Recipe


def tokens_of(process: Process) -> int:
    return int(process.log.timings.get("eval_tokens", 0))


def check_reply(process: Process, recipe: Recipe) -> Outcome:
    seen, facts, tokens = process.observation, process.log, tokens_of(process)
    if not tokens or not (seen.reply or seen.thinking):
        if facts.failure:
            return failed_with("reply", facts.failure)
        hint = "Read the terminal's output beside the log. A model that stops at once may need its chat template."
        return failed("reply", "output", "the model produced no text, although llama-cli ended with status 0", hint)
    if recipe.model.path == CANARY and seen.reply != CANARY_REPLY:
        hint = "Unless run.args changes sampling, RoPE or the template, this build computes wrongly on this device."
        return failed("reply", "output", f"the canary said {seen.reply!r:.80}, not {CANARY_REPLY}", hint)
    if recipe.expect.reply and not holds_words(seen.reply, recipe.expect.reply):
        hint = "Check the prompt and expect.reply. A model that thinks first needs more run.tokens."
        return failed("reply", "output", f"the reply {seen.reply!r:.120} lacks {recipe.expect.reply!r}", hint)
    return passed("reply", f"{tokens} tokens: {(seen.reply or seen.thinking)!r:.80}")
