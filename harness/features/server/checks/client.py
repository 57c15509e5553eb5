"""`server.client`: whether the user's client gets its reply from this server."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.server import ClientRun

NAME = "server.client"


def check_client(evidence: Evidence) -> Iterator[Outcome]:
    if not ((seen := evidence.read(NAME, ClientRun)) and (server := evidence.record.server)):
        return
    hint = (
        f"Run the client by hand. It must send its request to {server.url}/v1, and print the reply. "
        "The request must fit run.context."
    )
    if seen.error or not seen.reply:
        yield failed(NAME, "output", seen.error or "the client printed nothing", hint)
    elif seen.is_counted:
        yield passed(NAME, f"this server generated tokens for it, and it printed {seen.reply!r:.80}")
    elif seen.server_was_idle:
        yield failed(NAME, "output", "the client printed a reply, but did not get it from this server", hint)
    else:
        yield undecided(NAME, "nothing shows that the server answered the client: restart it, with --metrics")
