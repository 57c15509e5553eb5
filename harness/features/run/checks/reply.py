"""Whether the model gave the reply that the recipe expects."""

from harness.checks.answers import judge_results
from harness.checks.evidence import Process
from harness.checks.outcome import Outcome, failed, failed_with, passed
from harness.checks.placement.expectations import holds_words
from harness.schema.build import COMPLETION
from harness.schema.model import Workload
from harness.schema.recipe import CANARY, CANARY_REPLY, Recipe


def tokens_of(process: Process) -> int:
    return int(process.log.timings.get("eval_tokens", 0))


def check_reply(process: Process, recipe: Recipe, workload: Workload) -> Outcome:
    seen, facts, tokens = process.observation, process.log, tokens_of(process)
    if seen.request_error:
        return failed(
            "reply", "output", f"the request failed: {seen.request_error}", "Check run.prompt and run.context."
        )
    if not workload.generates:
        return judge_results("reply", seen.answers.results, workload)
    # llama-completion can end before its log's thread has written the timings. Its screen holds nothing but the reply.
    has_generated = tokens or (seen.program == COMPLETION and not facts.failure)
    if not has_generated or not (seen.reply or seen.thinking):
        if facts.failure:
            return failed_with("reply", facts.failure)
        hint = "Read the terminal's output beside the log. If the model stops at once, check run.prompt."
        return failed(
            "reply", "output", f"the model produced no text, although {seen.program} ended with status 0", hint
        )
    if recipe.model.path == CANARY and seen.reply != CANARY_REPLY:
        hint = "Unless run.args changes sampling, RoPE or the template, this build computes wrongly on this device."
        return failed("reply", "output", f"the canary said {seen.reply!r:.80}, not {CANARY_REPLY}", hint)
    if recipe.expect.reply and not holds_words(seen.reply, recipe.expect.reply):
        hint = "Check the prompt and expect.reply. A model that thinks first needs more run.tokens."
        return failed("reply", "output", f"the reply {seen.reply!r:.120} lacks {recipe.expect.reply!r}", hint)
    return passed("reply", f"{tokens or 'some'} tokens: {(seen.reply or seen.thinking)!r:.80}")
