"""How a llama.cpp process ended."""

import signal

from harness.checks.evidence import RUN, Process
from harness.checks.outcome import Outcome, failed, failed_with, passed
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.parsers.rules import starting
from harness.parsers.wording import worded
from harness.schema.record import Record
from harness.schema.results import Failure, Reason

_SENT_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
ILLEGAL_INSTRUCTION = Failure(
    class_="runtime-environment",
    stage="run",
    summary=starting.ILLEGAL_INSTRUCTION.summary,
    hint=worded(starting.ILLEGAL_INSTRUCTION.hint, "harness"),
    reason=Reason.ILLEGAL_INSTRUCTION,
)


def judge_ending(process: Process) -> Outcome:
    seen = process.observation
    if seen.status:
        return judge_death(seen.program, seen.status, process.log, seen.memory_bytes)
    if seen.status is None and seen.stopped_because:
        hint = "Raise run.timeout if the model is large or the device slow. The log shows how far it got."
        return failed(RUN, "timeout", f"{seen.program} {seen.stopped_because}", hint)
    return passed(RUN, f"{seen.program} {process.state if seen.status is None else 'ended with status 0'}")


def judge_death(program: str, status: int, facts: LogFacts, memory_bytes: int) -> Outcome:
    """Return why a program ended before it should have."""
    if facts.failure:
        return failed_with("run", facts.failure)
    if status == -signal.SIGILL:
        return failed_with("run", ILLEGAL_INSTRUCTION)
    on_host = [buffer for name, buffer in facts.load.kv_cache.items() if device_names.is_host(name)]
    if status == -signal.SIGKILL and sum(buffer.bytes for buffer in on_host) > 0.9 * memory_bytes:
        summary = f"the KV cache did not fit in memory, and the system killed {program}"
        hint = "Use a smaller context (run.context)."
        return failed("run", "allocation", summary, hint, (buffer.line.cite() for buffer in on_host))
    if status == -signal.SIGKILL and facts.load.is_real and not (facts.load.kv_cache or facts.ran):
        summary = f"{program} was killed before it had allocated the KV cache; the host probably ran out of memory"
        return failed("run", "allocation", summary, "Use a smaller context (run.context) or model.")
    how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
    hint = "Read the end of its output."
    if status == -signal.SIGKILL:
        hint = "The system may have run out of memory, as dmesg would show. Then use a smaller context or model."
        if facts.ran and "server" in program:
            hint += " A server also keeps prompts in the host's memory, up to --cache-ram and --ctx-checkpoints."
    reason = Reason.KILLED if -status in _SENT_FROM_OUTSIDE else None
    return failed_with(
        "run", Failure(class_="crash", stage="run", summary=f"{program} {how}", hint=hint, reason=reason)
    )


def judge_crash(witness: str, process: Process) -> Outcome | None:
    """Return a failure if a witness's process crashed. Running out of memory, or a missing option, is no crash."""
    program, status, facts = process.observation.program, process.observation.status or 0, process.log
    logged = facts.failure and facts.failure.class_
    signalled = status < 0 and status != -signal.SIGKILL and logged != "allocation"
    if status and (signalled or logged in ("device", "crash")):
        return judge_death(program, status, facts, 0).named(witness).at("witness")
    return None


def with_cpu_features(outcome: Outcome, record: Record) -> Outcome:
    """Explain an illegal instruction by the extensions of the build and of the CPU, where both are known."""
    if not (outcome.failure and outcome.failure.reason is Reason.ILLEGAL_INSTRUCTION):
        return outcome
    variants = list(record.build.cpu_features.values()) if record.build else []
    used = variants[0] if len(variants) == 1 else record.run.cpu_features if record.run else ()
    if not (used and record.host.cpu_features) or (record.recipe and record.recipe.run.emulate):
        return outcome
    if lacking := [name for name in used if name not in record.host.cpu_features]:
        summary = f"the build uses {', '.join(lacking)}, which this CPU lacks"
        words = {"summary": summary, "hint": worded("{any_cpu}.", "harness")}
    else:
        summary = f"{outcome.failure.summary}, although this CPU has the build's extensions: {' '.join(used)}"
        words = {"summary": summary, "hint": "Build on this host with another compiler. gdb shows the instruction."}
    return failed_with(outcome.check.name, outcome.failure.model_copy(update=words))
