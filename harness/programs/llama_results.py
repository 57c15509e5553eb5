"""How llama-results is told to compute the logits of a fixed text."""

from pathlib import Path
from typing import Literal

from harness.programs.flags.command_lines import tool_arguments
from harness.programs.flags.help import Flags
from harness.schema.recipe import Recipe

Side = Literal["cpu", "prompt", "decode"]

# Over 32 tokens in any vocabulary, so that the kernels for large batches are the ones used.
TEXT = (
    "The harbour master counted 17 boats at dawn, and by noon there were 23. She wrote each name in the ledger, "
    "checked the tide table twice, and then asked the pilot why the ferry from the north had not yet arrived."
)

_CONTEXT = 512
_PLACING = {
    "-dev",
    "--device",
    "-ot",
    "--override-tensor",
    "-sm",
    "--split-mode",
    "-ts",
    "--tensor-split",
    "-mg",
    "--main-gpu",
}


def logit_arguments(side: Side, recipe: Recipe, model: Path, text: str, cli: Flags, own: Flags) -> list[str]:
    """A micro-batch of 1 makes it use the decoding kernels."""
    if side == "cpu":
        run = recipe.run.changed({"devices": (), "tensor_split": (), "cpu_moe": None})
        recipe = recipe.model_copy(update={"backend": "cpu", "run": run})
    return [
        *tool_arguments(recipe, cli, own, without=_PLACING if side == "cpu" else ()),
        *("-m", str(model), "-p", text, "-c", str(max(recipe.run.context, _CONTEXT))),
        *("-b", str(_CONTEXT), "-ub", "1" if side == "decode" else str(_CONTEXT)),
    ]
