"""Whether llama.cpp warned that it goes on with something else than was asked for, such as another template."""

from harness.checks.outcome import Outcome, failed_with
from harness.parsers.log_facts import LogFacts
from harness.parsers.rules.warnings import CHATML, NO_DRAFTING

NAME, OF_SERVER = "warnings", "server.warnings"


def judge_warnings(facts: LogFacts, uses_template: bool) -> Outcome | None:
    matters = {CHATML: uses_template, NO_DRAFTING: facts.draft is not None}
    found = (each for each in facts.warnings if matters.get(each.rule, True))
    return next((failed_with(NAME, each.failure("run", (), facts.program)) for each in found), None)
