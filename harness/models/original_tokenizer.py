"""The tokenizer and template that a model was trained with, as transformers reads them."""

import json
import sys
from pathlib import Path

from harness.models.convert import check_tool, converter_packages, staged
from harness.models.remembered import remembered
from harness.models.safetensors_folder import Weights
from harness.schema.model import PROBES, Original
from harness.system import process
from harness.system.progress import Progress

_SCRIPT = Path(__file__).parent / "scripts/read_tokenizer.py"


def read_original(weights: Weights, log: Path, progress: Progress) -> Original:
    """Read the tokenizer with transformers. The result is cached, because transformers takes seconds to start."""

    def read() -> Original:
        converter_packages(progress, log)
        with progress.step("Reading the original tokenizer"), staged(weights, weights.small_files) as (folder, env):
            result = folder.parent.parent / "out"
            argv: process.Argv = [sys.executable, "-P", _SCRIPT, folder, json.dumps(texts), result]
            check_tool(process.run(argv, env=env, cwd=folder.parent, timeout=600, log=log), "transformers", log)
            return Original.model_validate_json(result.read_bytes())

    texts = list(PROBES.values())
    return remembered(Original, [weights.small_files, texts], [f"models/scripts/{_SCRIPT.name}"], read)
