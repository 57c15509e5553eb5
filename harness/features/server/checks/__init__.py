"""The `server.*` checks. A new one is a module here, with its row, and its requests in `../requests.py`."""

from functools import partial

from harness.checks import requests
from harness.checks.outcome import unavailable
from harness.checks.scope import CheckRule, Scope
from harness.features.arithmetic.checks.logits import OBSERVED
from harness.features.originals.checks import tokenizer
from harness.features.server.checks import (
    adapters,
    callers,
    cancelling,
    chat,
    client,
    draft,
    identity,
    json_schema,
    parser,
    process,
    prompt_cache,
    router,
    score,
    soak,
    streaming,
    template,
    tools,
    workloads,
)
from harness.features.server.checks.row import row
from harness.schema.model import Workload
from harness.schema.observation import ComparedLogits

_TLS = "server.tls"


def _of_a_workload(workload: Workload) -> CheckRule:
    """A chat server is sent images if it says that it takes them."""
    return row(
        workloads.name_of(workload),
        partial(workloads.check_workload, workload),
        _chats if workload is Workload.VISION else lambda scope: scope.workload is workload,
        lambda scope: scope.workload is not workload,
    )


def _chats(scope: Scope) -> bool:
    return scope.workload.uses_template


def _repeats_requests(scope: Scope) -> bool:
    """They come with the arithmetic witness. In records of earlier releases that came without them."""
    is_asked = scope.checks_a_server and scope.record.evidence_format >= 6
    return scope.workload.generates and scope.is_deep and (is_asked or scope.read(OBSERVED, ComparedLogits) is not None)


def _leaves_out_tls(scope: Scope) -> bool:
    return bool(scope.record.deployment and scope.record.deployment.address.startswith("https:"))


def _generates(scope: Scope) -> bool:
    return scope.workload.generates


_OF_THE_API = (
    row(streaming.NAME, streaming.check_streaming, _chats),
    row(json_schema.NAME, json_schema.check_json_schema, _chats),
    row(tools.NAME, tools.check_tools, _chats, is_expected=lambda scope: scope.recipe.expect.tools),
    row(prompt_cache.NAME, prompt_cache.check_prompt_cache, _chats),
    row(cancelling.NAME, cancelling.check_cancelling, _generates),
    row(draft.NAME, draft.check_draft, _generates, draft.has_no_draft, draft.has_a_floor),
)


ROWS = (
    *parser.ROWS,
    row(requests.HEALTH, process.check_health),
    row(identity.NAME, identity.check_identity),
    row(adapters.NAME, adapters.check_adapters, optional=adapters.has_no_adapters)._replace(since=2),
    row(
        workloads.EXTRAS,
        workloads.check_extras,
        lambda scope: scope.checks_a_server,
        lambda scope: not workloads.named_extras(scope),
    ),
    row(process.PLACEMENT, process.check_server_placement),
    row(process.WARNINGS, process.check_server_warnings, optional=bool),
    row(process.LIBRARIES, process.check_server_libraries, lambda scope: scope.has_binaries),
    row(tokenizer.OF_SERVER, tokenizer.check_server_tokenizer, lambda scope: scope.has_original),
    row(template.NAME, template.check_template, _chats),
    row(chat.NAME, chat.check_chat, _chats),
    *map(_of_a_workload, workloads.CHECKED),
    *(each._replace(since=6) for each in _OF_THE_API),
    row(callers.CALLERS, callers.check_callers, _repeats_requests),
    row(callers.CACHE, callers.check_cache, _repeats_requests),
    row(client.NAME, client.check_client, lambda scope: scope.recipe.server and scope.recipe.server.client),
    row(score.NAME, score.check_score, lambda scope: scope.recipe.server and scope.recipe.server.held_out),
    *soak.ROWS,
    *router.ROWS,
    CheckRule(
        _TLS, "server", lambda _: [unavailable(_TLS, "the server was checked without TLS")], _leaves_out_tls, since=6
    ),
)
