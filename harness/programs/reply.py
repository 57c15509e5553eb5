"""The model's words, apart from the banner and the echoed prompt."""

import re
from typing import NamedTuple

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r|[^\x08\n]\x08")
_THINKING = re.compile(r"\s*(?:\[Start thinking\]|<think>)(.*?)(?:\[End thinking\]|</think>|\Z)", re.DOTALL)
_ECHOED_BYTES = 500


class Reply(NamedTuple):
    text: str = ""
    thinking: str = ""


def from_transcript(transcript: str, prompt: str) -> Reply:
    """The file that --output-file writes."""
    sent = prompt.removesuffix("\n")
    _, found, answer = transcript.partition(f"User:\n{sent}\n\nAssistant:\n")
    return _split(answer) if found else Reply()


def from_chat_screen(screen: str, prompt: str) -> Reply:
    raw = prompt.encode()
    echo = prompt if len(raw) <= _ECHOED_BYTES else f"{raw[:_ECHOED_BYTES].decode(errors='replace')} ... (truncated)"
    _, found, rest = _plain(screen).partition(f"\n> {_plain(echo)}\n")
    return _split(re.sub(r"\n\[ Prompt: [^\n]*\]\s*\Z", "", _before_last_prompt(rest))) if found else Reply()


def from_bare_screen(screen: str) -> Reply:
    """Before the chat screen, and with --no-display-prompt, stdout holds the reply alone."""
    return _split(_before_last_prompt(_plain(screen)))


def _before_last_prompt(text: str) -> str:
    return text.rpartition("\n> ")[0]


def _plain(screen: str) -> str:
    return _CONTROL.sub("", screen)


def _split(answer: str) -> Reply:
    thought = _THINKING.match(answer)
    return Reply(answer[thought.end() :].strip(), thought[1].strip()) if thought else Reply(answer.strip())
