"""The lines that show why a run failed. llama.cpp exits 1 for every error, so the text decides; earlier rules win."""

from harness.parsers.rules import endings, model, starting, warnings
from harness.parsers.rules.devices import COMPUTING, NO_DEVICE
from harness.parsers.rules.downloads import DOWNLOADS
from harness.parsers.rules.memory import MEMORY
from harness.parsers.rules.requests import REQUESTS, SERVER_ERROR

FATAL = (
    *(*starting.HOST, *starting.OPTIONS, *DOWNLOADS),
    *(*model.PROJECTOR, *model.ADAPTERS, *model.MODEL),
    *(*MEMORY, *COMPUTING, *endings.CRASHES, *REQUESTS, *endings.UNEXPLAINED, endings.EXITED),
)
WARNINGS = (*warnings.BEFORE_A_LOAD, *warnings.OF_A_LOAD)
ALL = (*FATAL, *NO_DEVICE, *WARNINGS)

PATTERNS = tuple(rule.pattern for rule in (*ALL, SERVER_ERROR))
