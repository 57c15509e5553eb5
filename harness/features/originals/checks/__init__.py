"""The checks that hold a GGUF to its original, and those that need none."""

from harness.checks.scope import CheckRule, Scope
from harness.features.originals.checks import outputs, tokenizer, weights
from harness.schema.recipe import CANARY


def _has_own_model(scope: Scope) -> bool:
    """`check-server` reads the weights of a model that it is given."""
    return (scope.runs or scope.checks_a_server) and (
        scope.recipe.model.path != CANARY or bool(scope.record.extra_models)
    )


ROWS = (
    CheckRule(weights.NAME, "model", weights.check_weights, _has_own_model, since=4),
    CheckRule(
        tokenizer.SETTINGS,
        "model",
        tokenizer.check_settings,
        lambda scope: _has_own_model(scope) and scope.recipe.model.original,
        since=5,
    ),
    CheckRule(tokenizer.NAME, "model", tokenizer.check_tokenizer, lambda scope: scope.runs and scope.has_original),
)
OUTPUTS = CheckRule(
    outputs.NAME,
    "witness",
    outputs.check_outputs,
    lambda scope: scope.verifies and scope.has_original and scope.is_deep and scope.recipe.witnesses.outputs == "on",
    since=4,
)
