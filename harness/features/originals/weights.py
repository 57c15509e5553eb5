"""Examine the weights of every GGUF that is run, and compare them with the original's where that is known."""

from harness.errors import StageError
from harness.features.run.prepare_model import ModelPreparer, PreparedModel
from harness.models.converter_faults import encoders_of
from harness.models.derived import remembered
from harness.models.gguf_file import Model
from harness.models.safetensors_folder import Weights, has_tensors
from harness.schema.model import Comparison, ExaminedWeights, FileWeights
from harness.system.progress import Progress

_READER = ("ggml_types.py", "models/tensor_data.py")


def examine_weights(preparer: ModelPreparer, prepared: PreparedModel) -> ExaminedWeights:
    known = prepared.weights
    original = known if known and has_tensors(known.files) else None
    files = []
    for extra in prepared.extras:
        extra.check_fits(prepared.model)
    for model, is_projector, is_of_the_original in (
        (prepared.model, False, True),
        *(
            (each.model, True, each.role == "projector" and original and encoders_of(original))
            for each in prepared.extras
        ),
    ):
        found = _scanned(model, preparer.progress)
        if original and is_of_the_original and not (_is_converted_from(original, model) or found.not_finite):
            found = _with_comparison(found, model, original, is_projector, preparer)
        model.check_unchanged()
        files.append(found)
    return ExaminedWeights(files=tuple(files), original_lacks_weights=bool(known and not original))


def _is_converted_from(original: Weights, model: Model) -> bool:
    wanted = {digest for name, digest in original.files.items() if name.endswith((".safetensors", "config.json"))}
    return any(step.step == "convert" and wanted <= set(step.inputs.values()) for step in model.identity.lineage)


def _scanned(model: Model, progress: Progress) -> FileWeights:
    def scan() -> FileWeights:
        from harness.features.originals.scan import scan_weights  # imports numpy

        with progress.step(f"Reading the weights of {model.identity.filename}") as advance:
            found = scan_weights(model, advance)
        model.check_unchanged()
        return found

    found = remembered(FileWeights, model.identity.sha256, (*_READER, "features/originals/scan.py"), scan)
    return found.model_copy(update={"filename": model.identity.filename})


def _with_comparison(
    found: FileWeights, model: Model, original: Weights, is_projector: bool, preparer: ModelPreparer
) -> FileWeights:
    def compare() -> Comparison:
        from harness.features.originals.compare import compare_weights  # imports numpy

        reference = preparer.convert(original, is_projector)
        with preparer.progress.step(f"Comparing {model.identity.filename} with the original") as advance:
            compared = compare_weights(model, reference, advance)
        model.check_unchanged()
        reference.check_unchanged()
        return compared

    inputs = [model.identity.sha256, dict(original.files), preparer.recipe.source.commit, is_projector]
    try:
        return found.model_copy(
            update={"comparison": remembered(Comparison, inputs, (*_READER, "features/originals/compare.py"), compare)}
        )
    except StageError as error:
        return found.model_copy(update={"why_not_compared": error.summary})
