"""The steps that examine a GGUF, and compare it with its original."""

from collections.abc import Container

from harness.features.originals.checks import outputs, tokenizer, weights
from harness.features.originals.tokenizer import compare_settings, compare_tokenizer
from harness.features.originals.weights import examine_weights
from harness.features.run.prepare_model import ModelPreparer, PreparedModel
from harness.models.safetensors_folder import Weights
from harness.processes.context import Context, Parts, Step
from harness.records.run_folder import RunFolder
from harness.schema.model import Original


def examine_files(folder: RunFolder, preparer: ModelPreparer, prepared: PreparedModel, wanted: Container[str]) -> None:
    """Write the evidence that needs no llama.cpp, for those checks that are wanted."""
    if weights.NAME in wanted:
        folder.write(weights.NAME, examine_weights(preparer, prepared))
    if tokenizer.SETTINGS in wanted and prepared.original:
        folder.write(tokenizer.SETTINGS, compare_settings(preparer, prepared))


def tokenizer_step(original: Original | None) -> Step:
    def run(context: Context) -> Parts:
        assert original
        folder = context.folder
        compared = compare_tokenizer(
            original, context.model.path, context.binaries, context.box, folder.root, context.progress
        )
        folder.write(tokenizer.NAME, compared)
        yield None

    return Step((tokenizer.NAME,), run)


def outputs_step(original: Weights | None) -> Step:
    def run(context: Context) -> Parts:
        from harness.features.originals.outputs import compare_outputs  # imports numpy

        assert original
        context.folder.write(outputs.NAME, compare_outputs(context, original))
        yield None

    return Step((outputs.NAME,), run)
