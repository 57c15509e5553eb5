"""The checks of a device's arithmetic."""

from harness.checks.scope import CheckRule
from harness.features.arithmetic.checks import backend_ops, logits

ROWS = (
    # The arithmetic witness has the quick cases among its own.
    CheckRule(
        logits.QUICK,
        "witness",
        logits.check_quick,
        lambda scope: scope.verifies and scope.recipe.expected_offload != "none" and not scope.is_deep,
        followed_by=(backend_ops.NAME,),
        since=2,
    ),
    CheckRule(
        logits.NAME,
        "witness",
        logits.check_arithmetic,
        lambda scope: scope.runs and scope.is_deep,
        followed_by=(backend_ops.NAME,),
    ),
    CheckRule(
        backend_ops.NAME,
        "witness",
        backend_ops.check_backend_ops,
        lambda scope: scope.runs and scope.recipe.witnesses.backend_ops,
    ),
)
