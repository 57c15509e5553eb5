"""Keep credentials out of records, logs and the screen."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"(^|[_-])(TOKEN|(API|ACCESS|PRIVATE|SECRET|SIGNING|LICENSE)[_-]?KEY|SECRET|PASSWORD|PASSWD|PASS|PAT|CREDENTIALS?"
    r"|AUTH(ORIZATION)?|HFT)([_-]|$)",
    re.IGNORECASE,
)
_SECRET_FLAGS = {"--api-key", "--hf-token", "-hft"}
_IN_URL_OR_FLAG = re.compile(
    # Over HTTP a token often stands where the user name does. Over SSH a lone name is only a name.
    r"(?<=http://)[^/\s\"]+(?=@)|(?<=https://)[^/\s\"]+(?=@)|(?<=://)[^/\s\":]*:[^/\s\"]+(?=@)"
    r"|(?P<name>[?&]\w{0,20}(?:token|key|password|secret|signature)=|--(?:hf[_-]token|api[_-]key)=)[^&\s\"'\\]+",
    re.IGNORECASE,
)
# Only these parts of a record can hold what a user or a program wrote. Ids and hashes are never touched.
_FREE_TEXT = {
    *("args", "argv", "env", "options", "from", "origin", "prompt", "reply", "thinking"),
    *("summary", "hint", "text", "detail", "notices", "url", "client", "command", "system_prompt"),
    *("findings", "subject", "a", "b"),
}
# A shorter value would match innocent text. Such values are still hidden where their place gives them away.
_SHORTEST = 8


def hide_logins(text: str) -> str:
    """Hide what a URL, or a flag written with `=`, shows to be a secret."""
    return _IN_URL_OR_FLAG.sub(lambda found: f"{found['name'] or ''}{HIDDEN}", text)


def hide_settings(ini: str) -> str:
    lines = (line.partition("=") for line in ini.split("\n"))
    return "".join(f"{k}{equals}{HIDDEN if _is_secret(k.strip(' ;#'), v) else v}\n" for k, equals, v in lines)


@dataclass(frozen=True)
class Secrets:
    values: tuple[str, ...]

    @classmethod
    def among(cls, environments: Iterable[Mapping[str, str]], args: Sequence[str]) -> "Secrets":
        found = {value for env in environments for name, value in env.items() if _is_secret(name, value)}
        found |= {args[index] for index in _secret_positions(args)}
        # A forgotten comma makes one word of flag and value, which llama.cpp then quotes with dashes for underscores.
        joined = [words[1] for words in map(str.split, args) if _secret_positions(words[:2])]
        found |= {*joined, *(value.replace("_", "-") for value in joined)}
        return cls(tuple(sorted((value for value in found if len(value) >= _SHORTEST), key=len, reverse=True)))

    def hide(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, HIDDEN)
        return hide_logins(text)

    def hide_in(self, data: Any, key: str = "") -> Any:
        """A copy of a record's JSON data, without secrets."""
        if isinstance(data, dict) and key in ("env", "options"):
            return {name: HIDDEN if _is_secret(name, value) else self.hide(value) for name, value in data.items()}
        if isinstance(data, dict):
            return {name: self.hide_in(value, name) for name, value in data.items()}
        if isinstance(data, list):
            flagged = _secret_positions(data) if key in ("args", "argv", "client", "command") else ()
            return [HIDDEN if index in flagged else self.hide_in(item, key) for index, item in enumerate(data)]
        return self.hide(data) if isinstance(data, str) and key in _FREE_TEXT else data


def _is_secret(name: str, value: str) -> bool:
    # A path names where a secret is kept, and is no secret itself.
    return bool(_SECRET_NAME.search(name) and value) and not name.endswith(("_PATH", "_FILE", "_DIR", "_SOCK"))


def _secret_positions(args: Sequence[str]) -> list[int]:
    return [index for index in range(1, len(args)) if args[index - 1].replace("_", "-") in _SECRET_FLAGS]
