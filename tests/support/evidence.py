"""Evidence that is given as objects and text, for tests of single checks."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from harness.parsers.lines import Log


@dataclass
class InMemory:
    observations: dict
    logs: dict
    record: object = field(
        default_factory=lambda: SimpleNamespace(
            build=None, artifact=None, workload=None, extra_models=(), kind="verify"
        )
    )

    def read(self, name, kind):
        return self.observations.get(name)

    def reuse(self, function, *args):
        return function(*args)

    def parse(self, filename, parser, *args):
        return parser(Log(filename, [self.logs.get(filename, "")]), *args)
