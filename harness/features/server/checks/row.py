"""A server's row in the table of checks."""

from collections.abc import Iterable

from harness.checks import requests
from harness.checks.outcome import Outcome, unavailable, undecided
from harness.checks.scope import CheckRule, Condition, Judge, Scope
from harness.schema.server import FailedRequest
from harness.schema.server_api import Gap


def gap_of(name: str) -> str:
    """Return the name of the evidence that says why a check's requests could show nothing."""
    return f"{name}.gap"


def row(
    name: str,
    own: Judge,
    applies: Condition = bool,
    optional: Condition = lambda _: False,
    is_expected: Condition = lambda _: False,
) -> CheckRule:
    """A request that failed is reported by the check that it was for. A gap in what the recipe expects is a doubt."""

    def judge(scope: Scope) -> Iterable[Outcome]:
        if seen := scope.read(gap_of(name), Gap):
            return [(undecided if is_expected(scope) else unavailable)(name, seen.gap)]
        request = scope.read(requests.FAILED_REQUEST, FailedRequest)
        return [requests.explain_request(scope, request)] if request and request.check == name else own(scope)

    return CheckRule(name, "server", judge, lambda scope: scope.serves and applies(scope), optional)
