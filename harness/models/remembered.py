"""Results that take long and depend only on hashed files. They are kept in the cache by those hashes."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from harness.system import cache, files

Result = TypeVar("Result", bound=BaseModel)


def remembered(kind: type[Result], inputs: object, code: Iterable[str], compute: Callable[[], Result]) -> Result:
    """`inputs` is JSON data. `code` names the modules that compute the result, by their paths within the package."""
    package = Path(__file__).parent.parent
    key = json.dumps([kind.__name__, inputs, [files.sha256(package / name) for name in code]], sort_keys=True)
    path = cache.entry("results", f"{hashlib.sha256(key.encode()).hexdigest()}.json")
    with suppress(FileNotFoundError, ValidationError):
        return kind.model_validate_json(path.read_bytes())
    result = compute()
    files.write_text(path, result.model_dump_json())
    return result
