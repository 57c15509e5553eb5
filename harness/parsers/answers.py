"""A held-out answer or a reply, read as JSON."""

import json
import re
from contextlib import suppress

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def as_json(text: str) -> str | None:
    """One spelling for each JSON value, in which 1 is 1.0 and is not true."""
    fenced = _FENCE.fullmatch(text.strip())
    with suppress(ValueError, RecursionError, OverflowError):
        value = json.loads(
            fenced[1] if fenced else text, parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f
        )
        return json.dumps(value, sort_keys=True)
    return None
