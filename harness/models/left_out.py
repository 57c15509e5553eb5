"""The parts of an original model that its GGUF files do not hold. llama.cpp's converter drops them without a word."""

import math
import re
from collections.abc import Iterator, Sequence

from harness.models.gguf_file import Model
from harness.models.repairs import is_mask
from harness.models.safetensors_folder import Weights

_ENCODERS = {
    "vision": re.compile(r"vision|visual|vit\.|vpm\.|siglip"),
    "audio": re.compile(r"audio|sound_|speech_|conformer"),
}
_OUTPUT_LAYER = re.compile(r"lm_head|cls\.predictions|(?:en|de)coder\.embed_tokens|position_ids|pooler\.")
_NOTABLE_SHARE = 0.02


def encoders_of(weights: Weights) -> list[str]:
    """Return `vision` and `audio`, if the model has such a part."""
    names = weights.shapes()
    return [kind for kind, pattern in _ENCODERS.items() if any(map(pattern.search, names))]


def left_out(weights: Weights, model: Model, projectors: Sequence[Model]) -> Iterator[str]:
    shapes, names = weights.shapes(), set(model.tensor_names)
    for kind in encoders_of(weights):
        if not any(each.headers[0].metadata.get(f"clip.has_{kind}_encoder") for each in projectors):
            yield f"the {kind} encoder, which needs a projector (model.projector)"
    if "cls.output.weight" in names and "cls.weight" not in names and any("pooler.dense" in name for name in shapes):
        yield "the classifier's pooler, which llama.cpp's converter drops. `llama-harness model` keeps it"
    if any("_Dense/" in name for name in weights.files) and "dense_2.weight" not in names:
        yield "the dense layers of sentence-transformers, which llama.cpp has only for EmbeddingGemma"
    # An output layer may be a copy of the embeddings, and a classifier or an encoder has no use for one.
    patterns = (*_ENCODERS.values(), _OUTPUT_LAYER)
    own = sum(
        math.prod(shape)
        for name, shape in shapes.items()
        if not (is_mask(name) or any(p.search(name) for p in patterns))
    )
    kept = sum(math.prod(tensor.shape) for header in model.headers for tensor in header.tensors)
    if own and (share := 1 - kept / own) > _NOTABLE_SHARE + bool(encoders_of(weights)) / 10:  # their connectors
        yield f"{share:.0%} of the parameters, such as layers for multi-token prediction"
