"""The tokenizer and template that a model was trained with, as transformers reads them."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from harness.checks.tokenizer import PROBES, Original
from harness.models.convert import check_tool, converter_packages, staged
from harness.models.safetensors_folder import Weights
from harness.system import cache, files, process
from harness.system.progress import Progress

_SCRIPT = Path(__file__).parent / "scripts/read_tokenizer.py"


def read_original(weights: Weights, log: Path, progress: Progress) -> Original:
    """Read the tokenizer with transformers. The result is cached, because transformers takes seconds to start."""
    inputs = json.dumps([weights.small_files, PROBES, files.sha256(_SCRIPT)], sort_keys=True)
    path = cache.folder("tokenizers") / f"{hashlib.sha256(inputs.encode()).hexdigest()}.json"
    with suppress(FileNotFoundError, ValidationError):
        return Original.model_validate_json(path.read_bytes())
    converter_packages(progress, log)
    with (
        progress.step("Reading the original tokenizer"),
        staged(weights, weights.small_files) as (folder, env),
        files.replacing(path) as scratch,
    ):
        argv: process.Argv = [sys.executable, "-P", _SCRIPT, folder, json.dumps(PROBES), scratch]
        check_tool(process.run(argv, env=env, cwd=folder.parent, timeout=600, log=log), "transformers", log)
    return Original.model_validate_json(path.read_bytes())
