"""A server's row in the table of checks."""

from collections.abc import Iterable

from harness.checks import requests
from harness.checks.outcome import Outcome
from harness.checks.scope import CheckRule, Condition, Judge, Scope
from harness.schema.server import FailedRequest


def row(name: str, own: Judge, applies: Condition = bool, optional: Condition = lambda _: False) -> CheckRule:
    """A request that failed is reported by the check that it was for."""

    def judge(scope: Scope) -> Iterable[Outcome]:
        request = scope.read(requests.FAILED_REQUEST, FailedRequest)
        return [requests.explain_request(scope, request)] if request and request.check == name else own(scope)

    return CheckRule(name, "server", judge, lambda scope: scope.serves and applies(scope), optional)
