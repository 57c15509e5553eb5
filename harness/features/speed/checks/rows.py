"""One row of speed, derived from its process's log and output."""

import statistics
from typing import Any

from harness.checks.evidence import Evidence, Process
from harness.checks.outcome import Outcome, failed, failed_with, verdict_of, worst
from harness.checks.placement.buffer_sizes import may_hide_host_operations
from harness.checks.placement.check import offload_of
from harness.checks.process import Wanted, judge_process
from harness.checks.requests import explain_request
from harness.features.run.checks import check_operations, vouched_splits
from harness.features.speed.checks.tests import percentiles
from harness.parsers.lines import Log
from harness.parsers.llama_bench import read_result
from harness.parsers.llama_log import read_facts
from harness.parsers.server_log import read_timings
from harness.schema.build import BENCH, SERVER
from harness.schema.speed import Row, RowObservation

NAME = "bench"


def row_name(number: int) -> str:
    return f"bench-{number:03}"


def output_name(log: str) -> str:
    return f"{log.removesuffix('.log')}.out"


def judged_rows(evidence: Evidence) -> tuple[Row, ...]:
    """Return the record's rows, each with the verdict and the speeds that its evidence gives."""
    rows = evidence.record.bench.rows if evidence.record.bench else ()
    if evidence.record.evidence_format == 1:
        return rows
    return tuple(row.model_copy(update=judge_row(evidence, number)) for number, row in enumerate(rows, start=1))


def judge_row(evidence: Evidence, number: int) -> dict[str, Any]:
    """Return the fields of a `Row` that follow from evidence. Only a row that passes has speeds."""
    if (seen := evidence.read(row_name(number), RowObservation)) is None:
        raise LookupError(f"{row_name(number)}.observed.json is missing")
    process = Process(seen, evidence.parse(seen.log, read_facts, seen.log_format))
    samples = tuple(round(each, 3) for each in _samples(evidence, seen))
    outcome = judge_timed(evidence, process, seen)
    if outcome.check.status == "pass" and not samples:
        summary = f"{seen.program} did not print the one row that was asked for"
        outcome = failed(NAME, "output", summary, f"See {seen.log}.")
    verdict = verdict_of([outcome])
    requests = [each for timed in seen.rounds for each in timed] if verdict == "pass" else []
    return {
        **seen.test.model_dump(),
        "verdict": verdict,
        "detail": outcome.check.detail,
        "failure": outcome.at("bench").failure,
        "offload": offload_of(process),
        "log": seen.log,
        "samples": samples if verdict == "pass" else (),
        "tokens_per_second": statistics.median(samples) if verdict == "pass" else None,
        "first_token_ms": percentiles([1000 * (r.first_token - r.sent) for r in requests]) if requests else None,
        "latency_ms": percentiles([1000 * (r.done - r.sent) for r in requests]) if requests else None,
    }


def judge_timed(evidence: Evidence, process: Process, seen: RowObservation) -> Outcome:
    if seen.not_started:
        return failed_with(NAME, seen.not_started)
    if seen.failed_request:
        return explain_request(evidence, seen.failed_request, seen.log)
    vouched = seen.vouched_splits
    if not vouched and may_hide_host_operations(process.log.load):
        vouched = vouched_splits(evidence, check_operations(evidence))
    found = judge_process(process, Wanted("timed", seen.expect, seen.backend, vouched_splits=vouched))
    return worst(found.values()) or found["placement"]


def _samples(evidence: Evidence, seen: RowObservation) -> list[float]:
    """Return the tokens per second of each repetition."""
    tokens = seen.test.tokens
    if seen.program not in (BENCH, SERVER):
        speeds = evidence.parse(seen.log, logged_speeds)
        return speeds if len(speeds) == seen.repetitions else []
    if seen.program == SERVER:
        return [len(each) * tokens / (max(r.done for r in each) - min(r.sent for r in each)) for each in seen.rounds]
    printed = evidence.parse(output_name(seen.log), read_result)
    is_asked_for = printed and printed.is_of(seen.test, seen.repetitions)
    return [tokens * 1e9 / nanoseconds for nanoseconds in printed.samples_ns] if printed and is_asked_for else []


def logged_speeds(log: Log) -> list[float]:
    return [1000 * each.tokens / each.ms for each in read_timings(log) if each.phase == "eval" and each.ms]
