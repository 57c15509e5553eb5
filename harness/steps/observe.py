"""What every process that loads a model stores about that model."""

import re
from typing import Any, Literal

from harness.models.gguf_file import Model
from harness.parsers.llama_log import IMITATION
from harness.schema.observation import TensorTable

# In a log of unknown format, a fact counts anywhere in a line.
_IMITATION_WITHIN_A_LINE = re.compile(
    rb"buffer size = |layers to GPU|assigned to device|graph splits = |loaded meta data"
)


def about_model(model: Model, log_format: Literal["text", "json", "foreign"]) -> dict[str, Any]:
    """Return the fields of an `Observation` that `check_placement` needs. Call it after the model was loaded."""
    patterns = {"json": (), "text": (IMITATION,), "foreign": (IMITATION, _IMITATION_WITHIN_A_LINE)}[log_format]
    # Prompts and replies are logged only after the load, when nothing more is read about it.
    path = str(model.path).encode(errors="replace")
    return {
        "log_format": log_format,
        "model_path": str(model.path),
        "model_unchanged": model.is_unchanged(),
        "table": tensor_table(model),
        "imitates_log": any(pattern.search(path) or model.header_matches(pattern) for pattern in patterns),
    }


def tensor_table(model: Model) -> TensorTable:
    header, architecture = model.headers[0], model.identity.architecture
    return TensorTable(
        blocks=header.number(f"{architecture}.block_count") or 0,
        sizes={tensor.name: tensor.bytes for header in model.headers for tensor in header.tensors},
        has_kv_cache=header.metadata.get(f"{architecture}.attention.causal") is not False,
    )


def has_experts(model: Model) -> bool:
    return any("_exps" in tensor.name for header in model.headers for tensor in header.tensors)
