"""What every process that loads a model stores about that model."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from harness.launchers.base import Live
from harness.models.gguf_file import Extra, Model
from harness.observers.live_process import loaded_files
from harness.observers.resource_usage import read_driver
from harness.observers.tracer import Tracer
from harness.parsers.llama_log import IMITATION
from harness.processes.workloads import has_kv_cache
from harness.schema.observation import Observation, TensorTable

# In a log of unknown format, a fact counts anywhere in a line.
_IMITATION_WITHIN_A_LINE = re.compile(
    rb"buffer size = |layers to GPU|assigned to device|graph splits = |loaded meta data"
)


def observation(
    model: Model, log_format: Literal["text", "json", "foreign"], extras: Sequence[Extra] = (), **seen: Any
) -> Observation:
    """Return an observation with all that follows from the model. Call it after the model was loaded."""
    patterns = {"json": (), "text": (IMITATION,), "foreign": (IMITATION, _IMITATION_WITHIN_A_LINE)}[log_format]
    # Prompts and replies are logged only after the load, when nothing more is read about it.
    path = str(model.path).encode(errors="replace")
    own = {
        "log_format": log_format,
        "model_path": str(model.path),
        "model_unchanged": all(each.is_unchanged() for each in (model, *(extra.model for extra in extras))),
        "table": tensor_table(model),
        "imitates_log": any(pattern.search(path) or model.header_matches(pattern) for pattern in patterns),
    }
    return Observation.model_validate(own | seen)


def examine(live: Live | None, env: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of an `Observation` that only a live process shows."""
    return {"loaded": loaded_files(live, env), "driver": read_driver(live.pid, env)} if live else {}


def about_trace(tracer: Tracer, model: Model, folder: Path) -> dict[str, Any]:
    """Copy the trace into the run's folder if it can be used, and return the fields of an `Observation` about it."""
    trace = tracer.read()
    if why := tracer.why_incomplete():
        lacks = bool(tracer.library and tracer.was_loaded and not trace.unusable)
        return {"why_untraced": why, "can_preload": bool(trace.loads or trace.unusable), "lacks_trace": lacks}
    if not trace.loads:
        return {"why_untraced": "the tracer saw no model being loaded, as when ggml is linked into the program itself"}
    # A path that is not UTF-8 cannot be found in the trace. Any other missing path is for the check to report.
    if "\ufffd" in os.fsencode(model.path).decode(errors="replace"):
        return {"why_untraced": "the model's path is not UTF-8", "can_preload": True}
    tracer.store(folder)
    return {"traced": True}


def tensor_table(model: Model) -> TensorTable:
    header, architecture = model.headers[0], model.identity.architecture
    return TensorTable(
        blocks=header.number(f"{architecture}.block_count") or 0,
        sizes={tensor.name: tensor.bytes for header in model.headers for tensor in header.tensors},
        has_kv_cache=has_kv_cache(model),
    )


def has_experts(model: Model) -> bool:
    return any("_exps" in name for name in model.tensor_names)
