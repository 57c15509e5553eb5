"""How a llama.cpp process ended."""

import signal

from harness.checks.evidence import Process
from harness.checks.outcome import Outcome, failed, failed_with, passed
from harness.errors import Reason
from harness.parsers import device_names
from harness.parsers.log_facts import LogFacts
from harness.parsers.wording import worded
from harness.schema.results import Failure

_SENT_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
ILLEGAL_INSTRUCTION = Failure(
    class_="runtime-environment",
    stage="run",
    summary="the build uses instructions that this CPU lacks",
    hint=worded("{any_cpu}.", "harness"),
)


def check_ending(process: Process) -> Outcome:
    seen = process.observation
    if seen.status == 0:
        return passed("run", f"{seen.program} ended with status 0")
    if seen.status is None:
        hint = "Raise run.timeout if the model is large or the device slow. The log shows how far it got."
        return failed("run", "timeout", f"{seen.program} {seen.stopped_because}", hint)
    return judge_death(seen.program, seen.status, process.log, seen.memory_bytes)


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
    hint = "Read the end of the log."
    if status == -signal.SIGKILL:
        hint = "The system may have run out of memory, as dmesg would show. Then use a smaller context or model."
    reason = Reason.KILLED if -status in _SENT_FROM_OUTSIDE else None
    return failed_with(
        "run", Failure(class_="crash", stage="run", summary=f"{program} {how}", hint=hint, reason=reason)
    )


def judge_crash(witness: str, program: str, status: int, facts: LogFacts) -> Outcome | None:
    """Return a failure if a witness's process crashed. Running out of memory, or a missing option, is no crash."""
    logged = facts.failure and facts.failure.class_
    signalled = status < 0 and status != -signal.SIGKILL and logged != "allocation"
    if status and (signalled or logged in ("device", "crash")):
        return judge_death(program, status, facts, 0).named(witness).at("witness")
    return None
