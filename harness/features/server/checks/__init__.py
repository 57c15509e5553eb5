"""The `server.*` checks. A new one is a module here, with its row, and its requests in `../requests.py`."""

from collections.abc import Iterable
from functools import partial

from harness.checks import requests
from harness.checks.outcome import Outcome
from harness.checks.scope import CheckRule, Condition, Judge, Scope
from harness.features.arithmetic.checks.logits import OBSERVED
from harness.features.originals.checks import tokenizer
from harness.features.server.checks import (
    adapters,
    callers,
    chat,
    client,
    identity,
    process,
    score,
    template,
    workloads,
)
from harness.schema.model import Workload
from harness.schema.observation import ComparedLogits
from harness.schema.server import FailedRequest


def _row(name: str, own: Judge, applies: Condition = bool, optional: Condition = lambda _: False) -> CheckRule:
    """A request that failed is reported by the check that it was for."""

    def judge(scope: Scope) -> Iterable[Outcome]:
        request = scope.read(requests.FAILED_REQUEST, FailedRequest)
        return [requests.explain_request(scope, request)] if request and request.check == name else own(scope)

    return CheckRule(name, "server", judge, lambda scope: scope.serves and applies(scope), optional)


def _of_a_workload(workload: Workload) -> CheckRule:
    """A chat server is sent images if it says that it takes them."""
    return _row(
        workloads.name_of(workload),
        partial(workloads.check_workload, workload),
        _chats if workload is Workload.VISION else lambda scope: scope.workload is workload,
        lambda scope: scope.workload is not workload,
    )


def _chats(scope: Scope) -> bool:
    return scope.workload.uses_template


def _repeats_requests(scope: Scope) -> bool:
    """They come with the arithmetic witness. In records of earlier releases that came without them."""
    return scope.workload.generates and scope.is_deep and scope.read(OBSERVED, ComparedLogits) is not None


ROWS = (
    _row(requests.HEALTH, process.check_health),
    _row(identity.NAME, identity.check_identity),
    _row(adapters.NAME, adapters.check_adapters, optional=adapters.has_no_adapters)._replace(since=2),
    _row(
        workloads.EXTRAS,
        workloads.check_extras,
        lambda scope: scope.checks_a_server,
        lambda scope: not workloads.named_extras(scope),
    ),
    _row(process.PLACEMENT, process.check_server_placement),
    _row(process.WARNINGS, process.check_server_warnings, optional=bool),
    _row(process.LIBRARIES, process.check_server_libraries, lambda scope: scope.has_binaries),
    _row(tokenizer.OF_SERVER, tokenizer.check_server_tokenizer, lambda scope: scope.has_original),
    _row(template.NAME, template.check_template, _chats),
    _row(chat.NAME, chat.check_chat, _chats),
    *map(_of_a_workload, workloads.CHECKED),
    _row(callers.CALLERS, callers.check_callers, _repeats_requests),
    _row(callers.CACHE, callers.check_cache, _repeats_requests),
    _row(client.NAME, client.check_client, lambda scope: scope.recipe.server and scope.recipe.server.client),
    _row(score.NAME, score.check_score, lambda scope: scope.recipe.server and scope.recipe.server.held_out),
)
