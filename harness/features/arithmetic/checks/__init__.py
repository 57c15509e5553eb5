"""The checks of a backend's arithmetic."""

from harness.checks.scope import CheckRule
from harness.features.arithmetic.checks import architectures, backend_ops, logits, variants
from harness.schema.recipe import Recipe


def tries_architectures(recipe: Recipe) -> bool:
    """Only a build from source has test-llama-archs."""
    is_wanted = recipe.witnesses.is_deep and recipe.witnesses.architecture_seconds > 0
    return is_wanted and recipe.expected_offload != "none" and not (recipe.artifact or recipe.build.wheel)


ROWS = (
    CheckRule(
        logits.QUICK,
        "witness",
        logits.check_quick,
        lambda scope: scope.verifies and scope.recipe.expected_offload != "none",
        optional=lambda scope: scope.is_deep and scope.record.evidence_format < 5,  # `arithmetic` had its cases
        followed_by=(backend_ops.NAME,),
        since=2,
    ),
    CheckRule(
        logits.NAME,
        "witness",
        logits.check_arithmetic,
        lambda scope: scope.verifies or (scope.runs and scope.is_deep),
        followed_by=(backend_ops.NAME,),
        since=5,
    ),
    CheckRule(
        variants.NAME,
        "witness",
        variants.check_variants,
        lambda scope: scope.verifies and (variants.shipped(scope.record) or variants.idle_backends(scope)),
        since=5,
    ),
    CheckRule(
        architectures.NAME,
        "witness",
        architectures.check_architectures,
        lambda scope: scope.verifies and tries_architectures(scope.recipe),
        since=5,
    ),
    CheckRule(
        backend_ops.NAME,
        "witness",
        backend_ops.check_backend_ops,
        lambda scope: scope.runs and scope.recipe.witnesses.backend_ops,
    ),
)
