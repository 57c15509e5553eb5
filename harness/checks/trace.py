"""Whether the run was traced. What the trace shows is judged by the checks of placement and of the operations."""

from harness.checks.evidence import Process
from harness.checks.outcome import Outcome, confirmed, unavailable
from harness.checks.placement.check import disagreement_of, offload_of

NAME = "trace"


def judge_trace(process: Process) -> Outcome | None:
    """Return None for a record from before the tracer, and for a disagreement, which `placement` reports."""
    if why := process.observation.why_untraced:
        return unavailable(NAME, f"{why}; the log decides")
    if not process.traced or disagreement_of(process):
        return None
    if offload_of(process).source == "log":
        return unavailable(NAME, "the trace does not show the placement; the log decides")
    tensors = {name for each in process.traced.weights for name, _ in each.facts.tensors}
    shown = f"the buffers of {len(tensors)} tensors{'' if process.traced.graphs else ' but no graph'}"
    return confirmed(NAME, f"it shows {shown}, and the log does not differ")
