"""A soak: its settings, and what it measured."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat

from harness.schema.base import Frozen

_NUMBER = r"([0-9]{1,7}(?:\.[0-9]{1,7})?)"
_DURATION = re.compile(rf"(?:{_NUMBER}h ?)?(?:{_NUMBER}m ?)?(?:{_NUMBER}s|^{_NUMBER})?")


def seconds_in(duration: str) -> float:
    found = _DURATION.fullmatch(duration.strip().lower())
    parts = zip(found.groups(0), (3600, 60, 1, 1), strict=True) if found else ()
    if (seconds := sum(float(count) * unit for count, unit in parts)) < 1:
        raise ValueError(f"{duration!r} is not a time of a second or more, such as 90s, 10m or 1h30m")
    return seconds


def _checked(duration: str) -> str:
    seconds_in(duration)
    return duration


class SoakSettings(Frozen):
    duration: Annotated[str, AfterValidator(_checked), BeforeValidator(str, json_schema_input_type=str | float)]
    """Such as 90s, 10m or 1h30m. A number alone is seconds."""
    rate: Annotated[float, Field(ge=0.01, le=1000)] = 5
    """The most requests to start in a second. /slots is read besides."""
    callers: Annotated[int, Field(ge=1, le=8)] = 4
    """The most requests at once."""
    memory: bool = True
    """Turn it off to let a server pass whose memory cannot be seen from this host."""

    @property
    def seconds(self) -> float:
        return seconds_in(self.duration)


class Sample(Frozen):
    """The end of a round, in which each request was sent once. A long soak joins neighbouring samples."""

    seconds: FiniteFloat
    requests: int
    """Since the start, like `seconds`."""
    rounds: int = 1
    host_bytes: int | None = None
    """What the process has allocated and touched, in memory or in swap."""
    device_bytes: int | None = None
    typical_ms: FiniteFloat
    slowest_ms: FiniteFloat
    """The median and the longest time for a whole answer, among the other callers."""
    alone_ms: FiniteFloat
    """The time for one fixed request after the round, by which speed is judged."""
    other_load: FiniteFloat | None = None
    """The cores that other programs kept busy. Null if the server's process cannot be seen."""
    is_shared: bool = False
    """The server had other people's requests too, or would not show them."""


class Soak(Frozen):
    """The `server.soak` part of a record."""

    seconds: FiniteFloat
    requests: int
    kinds: dict[str, int]
    """How many of the requests were of each kind."""
    series: tuple[Sample, ...]

    def curves(self) -> dict[str, dict[str, list[tuple[float, float]]]]:
        """By a plot's title and a line's name, the points over the seconds."""

        def lines(unit: int, **fields: str) -> dict[str, list[tuple[float, float]]]:
            return {
                name: points
                for name, field in fields.items()
                if (points := [(each.seconds, value / unit) for each in self.series if (value := getattr(each, field))])
            }

        plots = {
            "memory, MiB": lines(2**20, host="host_bytes", device="device_bytes"),
            "latency, ms": lines(1, alone="alone_ms", typical="typical_ms", slowest="slowest_ms"),
        }
        return {title: found for title, found in plots.items() if found}
