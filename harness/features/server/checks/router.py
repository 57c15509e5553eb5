"""`server.router`."""

from harness.checks.scope import CheckRule

ROWS: tuple[CheckRule, ...] = ()
