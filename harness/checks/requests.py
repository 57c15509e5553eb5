"""What a failed request to a server means, for whichever check sent it."""

from harness.checks.ending import judge_death
from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed
from harness.parsers.llama_log import read_facts
from harness.parsers.server_answers import REQUESTS
from harness.schema.build import SERVER
from harness.schema.server import FailedRequest

HEALTH = "server.health"
FAILED_REQUEST = "server.error"
LOG = "server.log"


def is_too_long(error: str) -> bool:
    """Whether a server's error says that a prompt does not fit. Older servers answer that with HTTP 500."""
    return "context size" in error.lower() or "context window" in error


def explain_request(evidence: Evidence, request: FailedRequest, log: str = LOG) -> Outcome:
    name, error, server = request.check, request.error, evidence.record.server
    if request.flooded:
        return failed(name, "timeout", f"{SERVER} printed without end", f"Read the end of {log}.")
    if request.exit_status is not None:
        facts = evidence.parse(log, read_facts, request.log_format)
        return judge_death(SERVER, request.exit_status, facts, request.memory_bytes).named(name)
    if request.timed_out:
        return failed(name, "timeout", error, "Raise run.timeout if the model is large or the device slow.")
    if request.http_status in (401, 403):
        return failed(name, "usage", f"the server wants an API key: {error}", "Give --api-key, or server.api_key_env.")
    if name == HEALTH and server and server.argv is None:
        hint = "Check the URL and the port. `llama-harness explain LOG` tells why a server ended."
        if "failed to load" in error:
            return failed(name, "model-file", f"the router cannot start it: {error}", "Give its log to `explain`.")
        return failed(name, "runtime-environment", f"no llama-server answers at {server.url}: {error}", hint)
    if request.http_status is None:
        return failed(name, "crash", f"the server stopped answering: {error}", "Read the end of the server's log.")
    return _explain_refusal(name, error, request.http_status)


def _explain_refusal(name: str, error: str, status: int) -> Outcome:
    if is_too_long(error):
        return failed(name, "output", f"a request failed: {error}", "Use a larger context (run.context, or -c).")
    if "logits computation" in error or "does not support" in error:
        hint = "Start the server for this kind of model, as with --embeddings or --reranking, or set model.workload."
        return failed(name, "usage", f"a request failed: {error}", hint)
    if status >= 500:
        return failed(name, "output", f"a request failed: {error}", f"Read the server's log. See {REQUESTS}.")
    return failed(name, "output", f"a request failed: {error}", f"Check that this is llama-server. See {REQUESTS}.")
