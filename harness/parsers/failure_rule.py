"""A log line that means a failure."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from harness.llama_flags import flag_named
from harness.parsers.lines import Line, valid_text
from harness.parsers.wording import NOTHING_SHOWN, Program, Shown, worded
from harness.schema.results import Failure, FailureClass, Reason, Stage

_FLAG = re.compile(r"""[\\"']*([\w-]+)(?:[\\"':=,]|$)""")
"""The flag or variable that a message is about, among the quotes that a wrapper has added."""
_OF_THE_FLAG = re.compile(r"the argument has|value for")


@dataclass(frozen=True, eq=False)
class Rule:
    class_: FailureClass
    pattern: str
    summary: str
    """`{}` stands for the first group that matched, and `{memory}` for whose memory ran out."""
    hint: str
    """It may hold the placeholders of `wording`."""
    unless: str = ""
    """A pattern that makes the line harmless."""
    reason: Reason | None = None

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


# A table makes each rule by the name of its class.
allocation = partial(Rule, "allocation")
build_environment = partial(Rule, "build-environment")
crash = partial(Rule, "crash")
device = partial(Rule, "device")
model_compatibility = partial(Rule, "model-compatibility")
model_file = partial(Rule, "model-file")
output = partial(Rule, "output")
runtime_environment = partial(Rule, "runtime-environment")
timeout = partial(Rule, "timeout")
usage = partial(Rule, "usage")


@dataclass(frozen=True)
class Finding:
    rule: Rule
    line: Line
    detail: str
    shown: Shown | None = None

    def failure(self, stage: Stage, also: Iterable[Line] = (), program: Program = "harness") -> Failure:
        shown, named = self.shown or NOTHING_SHOWN, _FLAG.match(self.detail)
        flag = flag_named(named[1]) if named and self.rule.class_ == "usage" else None
        replacement = flag and (flag.reserved_advice if flag.effect == "reserved" else flag.advice)
        if "while handling" in self.line.text and not _OF_THE_FLAG.search(self.line.text):
            replacement = None  # this build has the flag, and refuses only its value
        return Failure(
            class_=self.rule.class_,
            stage=stage,
            summary=self.rule.summary.format(self.detail, memory=shown.memory),
            hint=replacement or worded(self.rule.hint, program, shown),
            reason=self.rule.reason,
            evidence=tuple(line.cite() for line in sorted({self.line, *also})),
        )


def findings(rules: Iterable[Rule], line: Line) -> Iterator[Finding]:
    for rule in rules:
        if (match := rule.regex.search(line.text)) and not (rule.unless and re.search(rule.unless, line.text)):
            yield Finding(rule, line, valid_text(next(filter(None, match.groups()), "").strip()[:200]))
