"""Whether llama.cpp warned that it goes on with something else than was asked for, such as another template."""

from harness.checks.outcome import Outcome, failed_with
from harness.parsers.log_facts import LogFacts
from harness.parsers.rules.warnings import CHATML

NAME, OF_SERVER = "warnings", "server.warnings"


def judge_warnings(facts: LogFacts, uses_template: bool) -> Outcome | None:
    found = (each for each in facts.warnings if uses_template or each.rule is not CHATML)
    return next((failed_with(NAME, each.failure("run", (), facts.program)) for each in found), None)
