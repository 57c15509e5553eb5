"""`server.router`: whether each of a router's models passes the server's checks, in a record of its own."""

from collections.abc import Iterator

from harness.checks.evidence import ROUTER
from harness.checks.other_run import judge_other_run
from harness.checks.outcome import Outcome, unavailable, undecided
from harness.checks.requests import FAILED_REQUEST, explain_request
from harness.checks.scope import CheckRule, Scope
from harness.schema.deployment import RoutedModel, Router
from harness.schema.server import FailedRequest


def check_router(scope: Scope) -> Iterator[Outcome]:
    router = scope.read(ROUTER, Router)
    yield from map(_judge_model, router.models if router else ())
    if request := scope.read(FAILED_REQUEST, FailedRequest):
        yield explain_request(scope, request)
    elif router and not router.chosen:
        yield undecided(ROUTER, f"the router has no model to check{''.join(f'; {each}' for each in _others(router))}")
    elif router and len(router.models) < len(router.chosen):
        yield undecided(ROUTER, f"{router.chosen[len(router.models)]} was not checked")
    elif router:
        yield from (unavailable(ROUTER, each) for each in _others(router))
        for name in dict.fromkeys(name for each in router.models for name in each.not_checked):
            yield unavailable(name, f"for {', '.join(each.name for each in router.models if name in each.not_checked)}")


def _others(router: Router) -> list[str]:
    return [f"{name} {why}" for name, why in router.passed_over.items()]


def _judge_model(model: RoutedModel) -> Outcome:
    return judge_other_run(ROUTER, model, f"it passes, with placement {model.placement}").about(model.name)


ROWS = (CheckRule(ROUTER, "server", check_router, lambda scope: scope.routes, since=6),)
