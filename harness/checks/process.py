"""One run, judged: its log and what was observed of it, against the recipe."""

import signal
from dataclasses import dataclass

from harness.backends import BACKENDS
from harness.checks.driver import judge_driver
from harness.checks.libraries import judge_libraries
from harness.checks.outcome import Outcome, as_required, failed, failed_with, passed, undecided
from harness.checks.placement.expectations import holds_words, judge_expectations, only_software
from harness.checks.placement.from_log import judge_placement
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.schema.observation import Observation
from harness.schema.offload import Offload
from harness.schema.recipe import CANARY, CANARY_REPLY, Recipe


@dataclass(frozen=True)
class Judgement:
    offload: Offload
    tokens: int
    outcomes: tuple[Outcome, ...]
    """The first failure among them is the one to report."""


def judge_run(recipe: Recipe, seen: Observation, facts: LogFacts, hashed: dict[str, str]) -> Judgement:
    if seen.imitates_log:
        offload = Offload(summary="text in the model imitates log lines, and this llama.cpp has no --log-jsonl")
    else:
        offload = judge_placement(facts, seen.table)
    tokens = int(facts.timings.get("eval_tokens", 0))
    ending = _judge_ending(seen, facts)
    if ending.failure:
        return Judgement(offload, tokens, (ending,))
    outcomes = (
        ending,
        judge_libraries(seen.loaded, hashed, offload.backend),
        _judge_model(seen, facts),
        _judge_no_device(recipe, seen, facts, offload) or judge_where(recipe, offload),
        _judge_reply(recipe, seen, facts, tokens),
        as_required(judge_driver(seen.driver, offload), recipe.witnesses.driver, "device"),
    )
    return Judgement(offload, tokens, outcomes)


def _judge_ending(seen: Observation, facts: LogFacts) -> Outcome:
    if seen.status == 0:
        return passed("run", "llama-cli ended with status 0")
    if seen.status is None:
        hint = "Raise run.timeout if the model is large or the device slow. The log shows how far it got."
        return failed("run", "timeout", f"llama-cli {seen.stopped_because}", hint)
    return judge_death("llama-cli", seen.status, facts, seen.memory_bytes)


def judge_death(program: str, status: int, facts: LogFacts, memory_bytes: int) -> Outcome:
    """Why a program ended before it should have."""
    if facts.failure:
        return failed_with("run", facts.failure)
    if status == -signal.SIGILL:
        summary = "the build uses instructions that this CPU lacks"
        return failed("run", "runtime-environment", summary, "Build on this host, or with GGML_NATIVE=OFF.")
    on_host = [buffer for name, buffer in facts.load.kv_cache.items() if device_names.is_host(name)]
    if status == -signal.SIGKILL and sum(buffer.bytes for buffer in on_host) > 0.9 * memory_bytes:
        summary = f"the KV cache did not fit in memory, and the system killed {program}"
        hint = "Use a smaller context (run.context)."
        return failed("run", "allocation", summary, hint, (buffer.line.cite() for buffer in on_host))
    if status == -signal.SIGKILL and facts.load.is_real and not (facts.load.kv_cache or facts.ran):
        summary = f"{program} was killed before its KV cache stood, most likely for lack of memory"
        return failed("run", "allocation", summary, "Use a smaller context (run.context) or model.")
    how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
    hint = "Read the end of the log."
    if status == -signal.SIGKILL:
        hint = "The system may have run out of memory, as dmesg would show. Then use a smaller context or model."
    return failed("run", "crash", f"{program} {how}", hint)


def judge_crash(witness: str, program: str, status: int, facts: LogFacts) -> Outcome | None:
    """A witness's run that crashes is evidence. One that lacks memory, or an option, only leaves none."""
    logged = facts.failure and facts.failure.class_
    signalled = status < 0 and status != -signal.SIGKILL and logged != "allocation"
    if status and (signalled or logged in ("device", "crash")):
        return judge_death(program, status, facts, 0).named(witness).at("witness")
    return None


def _judge_model(seen: Observation, facts: LogFacts) -> Outcome:
    load = facts.load
    if not seen.model_unchanged:
        return failed("model", "model-file", "the model changed after it was hashed", "Run again, and leave it alone.")
    if seen.imitates_log or load.path is None or load.start is None:
        return undecided("model", "the log does not say which file was loaded")
    if load.path != seen.model_path:
        summary = f"llama-cli loaded {load.path}, not the model that was hashed"
        hint = "Remove what selects another model from run.args, run.env and /etc/llama.cpp/config.ini."
        return failed("model", "model-file", summary, hint, [load.start.cite()])
    if load.foreign_tensors:
        summary = "llama-cli took tensors from a file that was not hashed"
        hint = "Remove --shard or --ple from run.env and /etc/llama.cpp/config.ini."
        return failed("model", "model-file", summary, hint, [load.foreign_tensors.cite()])
    return passed("model", "the file that was loaded is the hashed one")


def _judge_no_device(recipe: Recipe, seen: Observation, facts: LogFacts, offload: Offload) -> Outcome | None:
    """llama.cpp falls back to the CPU and exits 0 when it has no device. That is not a matter of placement."""
    if offload.placement != "none" or recipe.expected_offload == "none" or seen.listed_devices is None:
        return None
    if any(device_names.backend_of(*device) == recipe.backend for device in seen.listed_devices.items()):
        return None
    hint, logged = BACKENDS[recipe.backend].no_device_hint, facts.device_failure
    evidence = [*(logged.evidence if logged else ()), *([facts.no_gpu.cite()] if facts.no_gpu else ())]
    skipped = seen.skipped_devices
    if skipped and all(device_names.is_software(*device) for device in skipped.items()):
        summary = only_software(", ".join(skipped.values()))
        hint += " To test without a GPU, use the vulkan-software recipe."
    else:
        summary = logged.summary if logged else f"llama.cpp found no {recipe.backend} device"
    return failed("placement", "device", f"{summary}; the model ran on the host", hint, evidence or offload.evidence)


def judge_where(recipe: Recipe, offload: Offload) -> Outcome:
    expect = recipe.expect.model_copy(update={"offload": recipe.expected_offload})
    outcome = judge_expectations(offload, expect, recipe.backend)
    wants_kv_cache = expect.offload == "full" and not expect.host_kv_cache
    if outcome.check.status == "pass" and wants_kv_cache and offload.kv_cache == "unknown":
        return undecided("placement", "the log does not show where the KV cache is")
    return outcome


def _judge_reply(recipe: Recipe, seen: Observation, facts: LogFacts, tokens: int) -> Outcome:
    if not tokens or not (seen.reply or seen.thinking):
        if facts.failure:
            return failed_with("reply", facts.failure)
        hint = "Read the terminal's output beside the log. A model that stops at once may need its chat template."
        return failed("reply", "output", "the model produced no text, although llama-cli ended with status 0", hint)
    if recipe.model.path == CANARY and seen.reply != CANARY_REPLY:
        hint = "Unless run.args changes the sampling or the template, this build computes wrongly on this device."
        return failed("reply", "output", f"the canary said {seen.reply!r:.80}, not {CANARY_REPLY}", hint)
    if recipe.expect.reply and not holds_words(seen.reply, recipe.expect.reply):
        hint = "Check the prompt and expect.reply. A model that thinks first needs more run.tokens."
        return failed("reply", "output", f"the reply {seen.reply!r:.120} lacks {recipe.expect.reply!r}", hint)
    return passed("reply", f"{tokens} tokens: {(seen.reply or seen.thinking)!r:.80}")
