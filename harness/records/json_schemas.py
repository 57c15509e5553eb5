"""The published JSON Schemas, generated from the classes that read and write the formats."""

import json
import sys
from pathlib import Path

from harness.schema.matrix import Matrix
from harness.schema.recipe import Pin, Recipe
from harness.schema.record import Record

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def generate() -> dict[str, str]:
    """Each schema's text, by file name."""
    schemas = {
        "recipe": Recipe.model_json_schema(),
        "matrix": Matrix.model_json_schema(),
        "pin": Pin.model_json_schema(),
        "record": Record.model_json_schema(mode="serialization"),
    }
    return {f"{name}.schema.json": json.dumps(_DIALECT | schema, indent=2) + "\n" for name, schema in schemas.items()}


if __name__ == "__main__":
    for name, text in generate().items():
        Path(sys.argv[1], name).write_text(text)
