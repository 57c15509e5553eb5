"""Results that take long and depend only on hashed files and on packages. They are kept in the cache."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from harness.models.derived import changed_packages, installed_packages
from harness.system import cache, files

Result = TypeVar("Result", bound=BaseModel)


def remembered(kind: type[Result], inputs: object, code: Iterable[str], compute: Callable[[], Result]) -> Result:
    """`inputs` is JSON data. `code` names the modules that compute the result, by their paths within the package."""
    package = Path(__file__).parent.parent
    hashes = [files.sha256(package / name) for name in code]
    key = json.dumps([kind.__name__, inputs, hashes, metadata.version("gguf")], sort_keys=True)  # gguf decodes weights
    path = cache.entry("results", f"{hashlib.sha256(key.encode()).hexdigest()}.jsonl")
    with suppress(FileNotFoundError, ValueError):
        packages, stored = path.read_bytes().split(b"\n")
        if not changed_packages(json.loads(packages)):
            return kind.model_validate_json(stored)
    result = compute()
    with suppress(OSError):  # a read-only cache may hold the result of other packages
        files.write_text(path, f"{json.dumps(installed_packages())}\n{result.model_dump_json()}")
    return result
