"""The second witness: where the scheduler put the operations of one decoded token."""

from collections import Counter
from collections.abc import Iterator

from harness.checks.ending import judge_crash
from harness.checks.evidence import Evidence, process_of, recipe_of
from harness.checks.outcome import Outcome, as_required, confirmed, contradicted, unavailable
from harness.checks.reply import tokens_of
from harness.parsers.scheduler_dump import Node, last_graph
from harness.schema.recipe import Recipe

NAME = "operations"


def check_operations(evidence: Evidence) -> Iterator[Outcome]:
    if (process := process_of(evidence, NAME)) is None:
        return
    seen, recipe = process.observation, recipe_of(evidence)
    if crash := judge_crash(NAME, seen.program, seen.status or 0, process.log):
        outcome = crash
    elif seen.status != 0 or tokens_of(process) < 2:
        outcome = unavailable(NAME, f"the traced run decoded no token; see {NAME}.log")
    else:
        outcome = judge_operations(evidence.parse(f"{NAME}.log", last_graph, seen.log_format), recipe)
    yield as_required(outcome, recipe.witnesses.operations, "placement")


def judge_operations(graph: list[Node], recipe: Recipe) -> Outcome:
    heavy = [node for node in graph if node.is_product or node.is_attention]
    if not heavy:
        return unavailable(NAME, "the scheduler's dump shows no matrix product")
    on_host = [node for node in graph if node.on_host]
    on_device = [node for node in heavy if not node.on_host]
    report = f"of {len(graph)} operations for one token, the host ran {_tally(on_host)}"
    expected = recipe.expected_offload
    wrong = [node for node in heavy if node.on_host and not (node.is_attention and recipe.expect.host_kv_cache)]
    if expected == "full" and wrong:
        what = "attention runs" if all(node.is_attention for node in wrong) else "matrix products run"
        hint = "The device lacks a kernel for these. Try other KV cache types (-ctk, -ctv), or -fa auto."
        summary = f"the weights are on the device, but {what} on the host: {report}"
        return contradicted(NAME, "placement", summary, hint, (node.line.cite() for node in wrong[:4]))
    if (expected == "none") == bool(on_device):
        summary = f"{len(on_device)} matrix products and attentions ran on a device, with offload {expected}: {report}"
        cited = (node.line.cite() for node in (on_device or heavy)[:4])
        return contradicted(NAME, "placement", summary, "Check run.args for what moves the work.", cited)
    return confirmed(NAME, report)


def _tally(nodes: list[Node]) -> str:
    counts = Counter(node.operation for node in nodes).most_common()
    return ", ".join(f"{count} {operation}" for operation, count in counts) or "none"
