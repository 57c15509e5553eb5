"""Collects what went wrong in a log: failures, warnings that matter, and errors that no rule knows."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from itertools import islice

from harness.parsers import build_failures
from harness.parsers.failure_rule import Finding, Rule, findings
from harness.parsers.lines import Line, Search, Sieve, any_of
from harness.parsers.log_facts import Load
from harness.parsers.rules import endings, memory, model, starting, warnings
from harness.parsers.rules.devices import COMPUTING, NO_DEVICE, UNLOADED_BACKEND
from harness.parsers.rules.memory import MEMORY, OF_ANOTHER_PROGRAM, OF_THE_PROJECTOR, RETRIES, UNRESERVED
from harness.parsers.rules.model import DOWNLOADS
from harness.parsers.rules.requests import BAD_REQUEST, REQUESTS, SERVER_ERROR
from harness.parsers.settings_shown import ASKED_FOR, ROUTING, SIGNS, Run, Side, shown_by
from harness.parsers.wording import Program
from harness.schema.results import Failure

Settings = frozenset[tuple[str, Hashable]]
"""What a log shows of how a model was loaded. A load that was cut short shows a part of it."""

FATAL = (
    *(*starting.HOST, *starting.OPTIONS, *DOWNLOADS, *model.PROJECTOR, *model.ADAPTERS, *model.MODEL),
    *(OF_THE_PROJECTOR, *MEMORY, *COMPUTING, *endings.CRASHES, *REQUESTS, *endings.UNEXPLAINED, endings.EXITED),
)
"""llama.cpp exits 1 for every error, so the text decides why a run failed. An earlier rule wins."""
WARNINGS = (*warnings.BEFORE_A_LOAD, *warnings.OF_A_LOAD)
RUN_RULES = (*FATAL, *NO_DEVICE, UNLOADED_BACKEND, *WARNINGS)
_ALL_RULES = (*SIGNS, *RETRIES, *RUN_RULES, SERVER_ERROR)
RUN_PATTERNS = tuple(rule.pattern for rule in _ALL_RULES)

_RULES = Sieve((rule.pattern, rule) for rule in _ALL_RULES)
_SIDES: dict[Rule, Side] = {memory.OF_THE_HOST: "host", OF_ANOTHER_PROGRAM: "host", memory.OF_A_DEVICE: "device"}
_CRASH_CLASSES = ("crash", "allocation", "device")
_DEATHS = tuple(rule for rule in (*COMPUTING, *endings.CRASHES) if rule.class_ in _CRASH_CLASSES)
_ENDINGS = tuple(rule for rule in FATAL if rule not in DOWNLOADS)  # a good start tries optional files
_FINAL = re.compile(r"(?i:kill|earlyoom)|(?:CUDA|ROCm|MUSA) error")  # it ends the process, so no retry answers it
_MOST_CITED, _MOST_STARTS = 3, 1000
_search_for = cache(any_of)  # only a foreign log needs these searches
_LOGGED_AS_ERROR = (
    *(r"\d\.\d{3} E ", r"(?m:^E )", r'\\?"level\\?": ?\\?"error\\?", ?\\?"(?:time|msg)', r"\bmain ?: (?:error|failed)"),
    r"Exception caught at file",  # SYCL, without a level
    *(r"level=ERROR ", r"\b(?:panic|fatal error): ", r"\bError: POST predict"),  # Ollama and Go
    *(r"[a-z]Error: ", r"Exception: ", r"\.exceptions\.\w+: ", r"(?m:[a-z]Error(?:\r?$|\\[rn]))"),  # Python
    r"(?:send|recv) failed \(bytes_",  # both ends of RPC say this, and it ends only the client
)
_WORDED_AS_ERROR = re.compile(
    r"(?i:\b(?:error|fatal|panic|exception)[:!\] ]|\bfailed to |\bunable to |\w+(?:Error|Exception): )"
)
# A server refuses one bad request, or llama.cpp has another way.
_HARMLESS = re.compile(
    r"send_error|json\.exception|Failed to parse (?:messages|tools)"
    r"|TypeError: 'NoneType' object is not callable|(?:Cancelled|BrokenPipe|ConnectionReset)Error"  # as Python exits
    r"|failed to launch slot|http client error|/proc/meminfo|pinned memory|failed to mlock"
    r"|(?:sequence state|session file|kv cache|state_\w+:)|fit params|to fit|failed to truncate"
    r"|failed to find (?:a (?:memory )?slot|free space|(?:\d+ )?available)"
    r"|size_to_recv=1\)"  # an RPC client has left between two commands
    r"|invalid (?:token|logits)|Tool call mismatch|ignoring it|failed to (?:set|remove) |load_backend|Performing Test"
    r'|\w\("'  # source code that a compiler quotes
)


class TroubleReader:
    """`settings` and `run` describe the load that is being read."""

    def __init__(self, is_own: bool, settings: Callable[[], Settings], run: Callable[[], Run]) -> None:
        self._is_own, self._settings, self._run = is_own, settings, run
        self._signs: set[Rule] = set()
        self._ignored: dict[Rule, Finding] = {}
        """An allocation that failed in this start, and that llama.cpp went on without."""
        self._times: Counter[tuple[Settings, Rule]] = Counter()
        self._fatal: dict[Rule, Finding] = {}
        self._are_old = False
        self._warnings: dict[Rule, Finding] = {}
        self._build = build_failures.BuildReader()
        self._tries: dict[tuple[Settings, Rule], Finding] = {}
        self._requests: list[Line] = []
        self._earlier_requests: dict[Settings, list[Line]] = {}
        self._bad_requests = 0
        self._harmless_line = 0
        self.no_device: dict[str, Finding] = {}
        self.logged_error: Line | None = None
        """The last line that llama.cpp logged as an error, and that no rule knows."""
        self.worded_errors: list[Line] = []
        """The first lines of any program that read like an error, and that no rule knows."""

    @property
    def has_crashed(self) -> bool:
        return any(rule.class_ in _CRASH_CLASSES for rule in self._fatal)

    def read(self, line: Line, is_loaded: bool, is_down: bool) -> bool:
        """Return whether the line shows a new failure. With `is_loaded`, the model's file is known to be there."""
        if not self._is_own:
            self._build.read(line)
        suspects = _RULES.sift(line.text)
        if line.number == self._harmless_line and "ggml_vulkan: " in line.text:
            suspects = [rule for rule in suspects if rule not in MEMORY]
        if not suspects or (not self._is_own and build_failures.CHATTER.search(line.text)):
            return False
        known, is_new = () if self._are_old else self._fatal, False  # only a rule's first line is kept
        for finding in findings([rule for rule in suspects if rule not in known], line):
            if finding.rule is SERVER_ERROR:
                self._note_server_error(line, finding.detail, is_down)
            elif note := _NOTES.get(finding.rule):
                note(self, finding)
            elif self._is_fatal(finding.rule, is_loaded):
                if self._are_old:
                    # A load without a file is only the result of the download that failed before it.
                    causes = DOWNLOADS if finding.rule in DOWNLOADS else ()
                    self._fatal = {rule: each for rule, each in self._fatal.items() if rule in causes}
                    self._are_old = False
                self._fatal[finding.rule], is_new = finding, True
        return is_new

    def _is_fatal(self, rule: Rule, is_loaded: bool) -> bool:
        if rule is endings.EXITED:
            return is_loaded or ROUTING in self._signs
        return not (is_loaded and rule in DOWNLOADS)

    def _note_sign(self, finding: Finding) -> None:
        self._signs.add(finding.rule)

    def _note_retry(self, finding: Finding) -> None:
        retried = (rule for rule, each in self._fatal.items() if rule in MEMORY and not _FINAL.search(each.line.text))
        self._forget(tuple(retried), since=finding.line.number - RETRIES[finding.rule])
        if finding.rule is memory.UNPINNED and finding.detail:
            self._harmless_line = finding.line.number + 1

    def _note_warning(self, finding: Finding) -> None:
        self._warnings[finding.rule] = self._advised(finding)

    def _note_no_device(self, finding: Finding) -> None:
        self.no_device[NO_DEVICE[finding.rule]] = finding

    def _note_unloaded_backend(self, finding: Finding) -> None:
        if not self._is_own:  # our own run asks the loader
            self.no_device[finding.detail] = next(findings(starting.HOST, finding.line), finding)

    def _note_projector(self, finding: Finding) -> None:
        self._note_ignored(finding.rule, (UNRESERVED, *_SIDES))

    def _note_ignored(self, rule: Rule, causes: tuple[Rule, ...]) -> None:
        """The start goes on. A failure of the context would have ended it, so that one is an earlier start's."""
        failed = None if self._are_old or memory.OF_THE_CONTEXT in self._fatal else self._worst(causes)
        if failed and not self._ignored:
            self._ignored = {rule: self._advised(replace(failed, rule=rule))}
            self._fatal |= self._ignored

    def _advised(self, finding: Finding) -> Finding:
        """Add what the log has shown so far, unless that was done when the finding's own start ended."""
        if finding.shown:
            return finding
        sides = [(each.line.number, _SIDES[rule]) for rule, each in self._fatal.items() if rule in _SIDES]
        run = self._run()
        if finding.rule is UNRESERVED and run.projector and not run.is_serving:  # a context would have said more
            finding = replace(finding, rule=OF_THE_PROJECTOR)
        run = run._replace(has_projector=finding.rule is OF_THE_PROJECTOR or finding.rule in REQUESTS)
        return replace(finding, shown=shown_by(run, self._signs, max(sides)[1] if sides else None))

    def _note_server_error(self, line: Line, status: str, is_down: bool) -> None:
        """`status` is that of a line in an access log. Such a line follows the line with its cause."""
        if not status and re.search(BAD_REQUEST, line.text):
            self._bad_requests += 1
        elif status == "500" and self._bad_requests:
            self._bad_requests -= 1
        elif (status not in ("", "500") and is_down) or (status == "503" and "POST" not in line.text):
            return  # the usual answer while a server loads, and to a health check while it is busy
        elif len(self._requests) < _MOST_CITED:
            self._requests.append(line)

    def look_for_unknown(self, search: Search, has_weights: bool) -> None:
        """Search one block of a foreign log."""
        for line in filter(_is_unknown, search(_search_for(_LOGGED_AS_ERROR))):
            self.logged_error = line
        if not (has_weights or self._fatal or self.worded_errors):
            found = search(_search_for((_WORDED_AS_ERROR.pattern,)))
            kept = (line for line in found if _WORDED_AS_ERROR.search(line.text))  # not in a part that was cut off
            self.worded_errors = list(islice(filter(_is_unknown, kept), 3))

    def note_next_load(self) -> None:
        """The failures so far stand until this load succeeds, or fails in its own way."""
        if not self._are_old and (ending := self._worst(_ENDINGS)) and len(self._tries) < _MOST_STARTS:
            if ending.rule.class_ not in _CRASH_CLASSES:  # it may be the next start's, which logged no load
                ending = self._worst(_DEATHS) or ending
            key = self._settings(), ending.rule
            self._tries[key] = self._fatal[ending.rule] = self._advised(ending)
            self._times[key] += 1
        if self._requests and len(self._earlier_requests) < _MOST_STARTS:
            self._earlier_requests.setdefault(self._settings(), self._requests)
        self._are_old, self._requests, self._bad_requests = True, [], 0
        self._signs &= set(ASKED_FOR)

    def note_other_start(self) -> None:
        """Another process begins. A projector may be loaded before its model, so a load alone does not show that."""
        self._ignored = {}

    def note_weights(self) -> None:
        self._recover()

    def note_loaded(self) -> None:
        self._note_ignored(UNRESERVED, (UNRESERVED,))
        self._recover()

    def _recover(self) -> None:
        self._fatal, self._requests, self._build = dict(self._ignored), [], build_failures.BuildReader()
        self._are_old &= not self._ignored

    def note_context(self) -> None:
        """The context stands, so an allocation that failed on the way had a fallback."""
        self._forget(MEMORY)

    def note_answer(self) -> None:
        self._forget((*REQUESTS, OF_ANOTHER_PROGRAM))

    def _forget(self, rules: tuple[Rule, ...], since: int = 0) -> None:
        if self._fatal:
            kept = self._fatal.items()
            self._fatal = {rule: each for rule, each in kept if rule not in rules or each.line.number < since}

    def _worst(self, rules: tuple[Rule, ...]) -> Finding | None:
        return next((self._fatal[rule] for rule in rules if rule in self._fatal), None) if self._fatal else None

    def failure(self, program: Program) -> Failure | None:
        worst = self._worst(FATAL)
        related = (each.line for each in self._fatal.values() if worst and each.rule.class_ == worst.rule.class_)
        cited = list(dict.fromkeys(related))[:_MOST_CITED]
        of_the_run = self._advised(worst).failure("run", cited, program) if worst else self._crash_loop(program)
        # make also stops when a program that it ran fails.
        return (self._build.failure() if self._build.has_error or not of_the_run else None) or of_the_run

    def _crash_loop(self, program: Program) -> Failure | None:
        """A start that ran out of memory counts only with its whole load: it never logged the size that did not fit."""
        last = self._settings()
        for (earlier, rule), finding in self._tries.items():
            is_same = earlier == last or (rule in _DEATHS and (earlier < last or last < earlier))
            if earlier and last and is_same and rule.class_ in _CRASH_CLASSES:
                found = finding.failure("run", (), program)
                times = self._times[earlier, rule]
                starts = f"{times} earlier starts" if times > 1 else "an earlier start"
                summary = f"{starts} with the same load failed: {found.summary}"
                hint = f"{found.hint} If the cause has been fixed since, give only the log of the starts after the fix."
                return found.model_copy(update={"summary": summary, "hint": hint})
        return None

    def failed_tries(self, program: Program) -> tuple[Failure, ...]:
        latest = sorted(self._tries.values(), key=lambda each: each.line.number)[-_MOST_CITED:]
        return tuple(each.failure("run", (), program) for each in latest)

    def failed_requests(self) -> tuple[Line, ...]:
        return (*self._earlier_requests.get(self._settings(), ()), *self._requests)[:_MOST_CITED]

    def warnings_about(self, load: Load, earlier_end: int) -> tuple[Finding, ...]:
        """`earlier_end` is the last line of the weights of the load before `load`."""
        since = load.start.number if load.start else 0
        found = (self._warnings[rule] for rule in WARNINGS if rule in self._warnings)
        return tuple(
            each
            for each in found
            if each.line.number > (earlier_end if each.rule in warnings.BEFORE_A_LOAD else since)
            and not any(f"[{each.detail}]" in buffer for buffer in load.weights)  # a later try has reached it
        )


_NOTES = {
    **dict.fromkeys(SIGNS, TroubleReader._note_sign),
    **dict.fromkeys(RETRIES, TroubleReader._note_retry),
    **dict.fromkeys(WARNINGS, TroubleReader._note_warning),
    **dict.fromkeys(NO_DEVICE, TroubleReader._note_no_device),
    UNLOADED_BACKEND: TroubleReader._note_unloaded_backend,
    OF_THE_PROJECTOR: TroubleReader._note_projector,
}
"""How each line is read that does not itself end a run."""


def _is_unknown(line: Line) -> bool:
    if _HARMLESS.search(line.text) or build_failures.CHATTER.search(line.text):
        return False
    return all(rule in SIGNS for rule in _RULES.sift(line.text))  # an error may quote a command line
