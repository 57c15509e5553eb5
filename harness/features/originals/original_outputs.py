"""The outputs of the original weights, as transformers computes them on the CPU."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.models import scripts
from harness.models.convert import SECONDS, converter_packages, staged
from harness.models.safetensors_folder import Weights
from harness.system import host, process
from harness.system.progress import Progress

_SCRIPT = Path(scripts.__file__).with_name("run_original.py")
_BYTES_FOR_A_WEIGHT, _SPARE_BYTES = 5, 2 << 30


class NoOutputsError(Exception):
    """Says why transformers gave nothing."""


def pooling_of(weights: Weights) -> str:
    """Return the pooling that sentence-transformers would use. Without its files that is the mean."""
    name = next((name for name in weights.files if name.endswith("_Pooling/config.json")), "")
    config = weights.config(name)
    modes = {"cls": config.get("pooling_mode_cls_token"), "lasttoken": config.get("pooling_mode_lasttoken")}
    return next((mode for mode, is_on in modes.items() if is_on), str(config.get("pooling_mode", "mean")))


def original_outputs(weights: Weights, job: Mapping[str, object], log: Path, progress: Progress) -> NDArray[np.float32]:
    needed = _BYTES_FOR_A_WEIGHT * sum(map(math.prod, weights.shapes().values())) + _SPARE_BYTES
    if needed > (free := host.usable_memory()):
        raise NoOutputsError(f"the original needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free")
    converter_packages(progress, log)
    with progress.step("Running the original weights"), staged(weights, weights.files) as (folder, env):
        asked, result = (folder.parent.parent / name for name in ("job.json", "result.npy"))
        asked.write_text(json.dumps(job))
        done = process.run(
            [sys.executable, "-P", _SCRIPT, folder, asked, result], env=env, cwd=folder.parent, timeout=SECONDS, log=log
        )
        if not done.ok:
            raise NoOutputsError(f"transformers cannot run the original: {done.last_line:.200}")
        rows: NDArray[np.float32] = np.load(result)
    return rows
