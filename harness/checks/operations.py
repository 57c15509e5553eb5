"""Where the scheduler put the operations, and what the splits of the graph show where nothing names them."""

from collections import Counter
from collections.abc import Sequence

from harness.checks.evidence import Process
from harness.checks.outcome import Outcome, confirmed, contradicted, unavailable, undecided
from harness.checks.placement.buffer_sizes import may_hide_host_operations
from harness.checks.placement.from_trace import typical_graph
from harness.parsers.trace import Node
from harness.schema.recipe import Expectations

NAME = "operations"


def has_traced_graphs(process: Process | None) -> bool:
    return bool(process and process.traced and process.traced.graphs)


def judge_traced_operations(process: Process, expect: Expectations) -> Outcome | None:
    """Return None if the trace has no graph. A full offload must hold for every graph, prompts included."""
    graphs = process.traced.graphs if process.traced else []
    if (typical := typical_graph(graphs)) is None:
        return None
    if expect.offload != "full" and typical.facts.graph == "prompt":
        # llama.cpp may send a large batch's work to a device, and skips the output layer for most batches.
        expect = expect.model_copy(update={"offload": None})
    outcomes = [
        judge_operations(graph.nodes, expect, _describe_batch(graph.facts.tokens))
        for graph in (typical, *(graphs if expect.offload == "full" else ()))
    ]
    return next((outcome for outcome in outcomes if outcome.failure), outcomes[0])


def _describe_batch(tokens: int) -> str:
    return "one token" if tokens == 1 else f"a batch of {tokens}"


def judge_operations(graph: Sequence[Node], expect: Expectations, batch: str = "one token") -> Outcome:
    heavy = [node for node in graph if node.is_product or node.is_attention]
    if not heavy:
        return unavailable(NAME, "the graph has no matrix product")
    on_host = [node for node in graph if node.on_host]
    on_device = [node for node in heavy if not node.on_host]
    report = f"of {_count(graph)} operations for {batch}, the host ran {_tally(on_host)}"
    expected = expect.offload
    wrong = [node for node in heavy if node.on_host and not _may_run_on_host(node, expect)]
    if expected == "full" and wrong:
        what = "attention runs" if all(node.is_attention for node in wrong) else "matrix products run"
        hint = "The device lacks a kernel for these. Try other KV cache types (-ctk, -ctv), or -fa auto."
        summary = f"the weights are on the device, but {what} on the host: {report}"
        return contradicted(NAME, "placement", summary, hint, (node.line.cite() for node in wrong[:4]))
    if expected and (expected == "none") == bool(on_device):
        summary = (
            f"{_count(on_device)} matrix products and attentions ran on a device, with offload {expected}: {report}"
        )
        cited = (node.line.cite() for node in (on_device or heavy)[:4])
        return contradicted(NAME, "placement", summary, "Check run.args for what moves the work.", cited)
    return confirmed(NAME, report)


def _may_run_on_host(node: Node, expect: Expectations) -> bool:
    # llama.cpp keeps the tensors named masked_embd_* on the host as inputs, and multiplies by one of them.
    return (node.is_attention and expect.host_kv_cache) or node.weight.startswith("masked_embd_")


def _count(nodes: Sequence[Node]) -> int:
    return sum(node.count for node in nodes)


def _tally(nodes: Sequence[Node]) -> str:
    counts: Counter[str] = Counter()
    for node in nodes:
        counts[node.operation] += node.count
    return ", ".join(f"{count} {operation}" for operation, count in counts.most_common()) or "none"


def judge_splits(process: Process, expect: Expectations, vouched: int) -> Outcome | None:
    """Without a trace, only the splits show an operation on the host, and not whether it is one that matters."""
    load = process.log.load
    if expect.offload != "full" or process.traced or not (load.splits and may_hide_host_operations(load)):
        return None
    doubt = (
        f"the weights are on the device, but a token takes {load.splits.value} splits, so each block may run an "
        "operation on the CPU. Attention does that with a KV cache type that the device lacks: try f16. "
        "`verify` with these settings and witnesses.operations=on names the operation"
    )
    return undecided("placement", doubt) if load.splits.value > vouched else None
