"""Find secrets, and hide them in text and in a record's data."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

HIDDEN = "[hidden]"
LOGIN_CLUE = r'://[^/\s"]+@|(?i:(?:[?&]\w{0,20}(?:token|key|password|secret|signature)|--hf.token|--api.key)=)'
"""An RE2 pattern that matches wherever `hide_logins` would change something."""

Keep = Callable[[int, int], bool]
"""Takes the start and the end of a secret in some bytes, and returns whether to leave it there."""

_SECRET_WORD = (
    r"(?:TOKEN|(?:API|ACCESS|PRIVATE|SECRET|SIGNING|LICENSE)[_-]?KEY|SECRET|(?:PG)?PASSWORD|PASSWD|PASS|PAT|CREDENTIALS?"
    r"|AUTH(?:ORIZATION)?|HFT)"
)
_SECRET_NAME = re.compile(rf"(^|[_-]){_SECRET_WORD}([_-]|$)", re.IGNORECASE)
_SECRET_FLAG = re.compile(rf"-hft|--(?!no[_-])(?:[\w-]*[_-])?{_SECRET_WORD}", re.IGNORECASE)
# --flag=VALUE, NAME=VALUE, -DNAME=VALUE and an HTTP header. Lower-case names are left out: --override-kv has those.
_NAMED_VALUE = re.compile(r"(--[\w-]+)[= ](.+)|(?:-D)?([A-Z][A-Z\d_]*)=(.+)|([A-Za-z][\w-]*): +(.+)", re.DOTALL)
_IN_URL_OR_FLAG = re.compile(
    # Over HTTP a token often stands where the user name does. Over SSH a lone name is only a name.
    r"(?<=http://)[^/\s\"]+(?=@)|(?<=https://)[^/\s\"]+(?=@)|(?<=://)[^/\s\":]*:[^/\s\"]+(?=@)"
    r"|(?P<name>[?&]\w{0,20}(?:token|key|password|secret|signature)=|--(?:hf[_-]token|api[_-]key)=)[^&\s\"'\\]+",
    re.IGNORECASE,
)
# Any program's arguments can be code, JSON or settings of its own.
_IN_ANY_ARGUMENT = re.compile(
    rf"""(?:(?<![a-z])(?:{_SECRET_WORD}|key)["']?\s*[=:]|--[\w-]*key\s)\s*["']?([^\s"',;)}}$][^\s"',;)}}]*)"""
    r"|\b((?:hf_|sk-)[\w-]{16,})",
    re.IGNORECASE,
)
_SETTING = re.compile(r"(?<![^\r\n])([ \t;#]*([\w.-]+)[ \t]*=[ \t]*)([^\r\n]*)")
_TAKES_SCRIPT = re.compile(r"-[a-z]*c")
_COMMAND_LINES = ("args", "argv", "client", "command")
# Only these parts of a record can hold what a user or a program wrote. Ids and hashes are never changed.
_FREE_TEXT = {
    *_COMMAND_LINES,
    *("env", "options", "from", "origin", "prompt", "reply", "thinking", "path", "model_path"),
    *("summary", "hint", "text", "detail", "notices", "url", "system_prompt", "findings", "subject", "a", "b"),
}
_RECORD_IDS = {"comparison": ("a", "b")}
# A shorter value would match innocent text. Such values are still hidden where their place identifies them.
_SHORTEST = 8
_LONGEST_USER_NAME = 15
_CONTROL_LETTERS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_MARK = HIDDEN.encode()


def hide_logins(text: str) -> str:
    """Hide what a URL, or a flag written with `=`, shows to be a secret."""
    return _IN_URL_OR_FLAG.sub(lambda found: f"{found['name'] or ''}{HIDDEN}", text)


def hide_settings(ini: str) -> str:
    """Hide the values of an INI file's secret keys, including keys that are commented out."""
    return _SETTING.sub(lambda line: line[1] + HIDDEN if is_secret(line[2], line[3]) else line[0], ini)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable's name marks its value as a secret. The path of a file that holds a secret is none."""
    is_path = name.upper().replace("-", "_").endswith(("_PATH", "_FILE", "_DIR", "_SOCK"))
    return bool(_SECRET_NAME.search(name) and value) and not is_path


@dataclass(frozen=True, repr=False)
class Secrets:
    """The values to hide, longest first."""

    values: tuple[str, ...]

    @classmethod
    def among(cls, environments: Iterable[Mapping[str, str]], args: Sequence[str]) -> "Secrets":
        """Collect the secrets in some variables and in a command line."""
        variables = [variable for env in environments for variable in env.items()]
        named = [value for name, value in variables if is_secret(name, value)]
        named += [args[index] for index in _secret_positions(args)]
        joined = [value for word in args if (value := _value_in(word))]
        # llama.cpp quotes an argument that it does not know with dashes for underscores.
        named += [*joined, *(value.replace("_", "-") for value in joined)]
        logins = [login for text in (*(value for _, value in variables), *args) for login in _logins_in(text)]
        scripts = [word for flag, word in pairwise(args) if _TAKES_SCRIPT.fullmatch(flag)]
        inner = [value for script in scripts for value in cls.among([], _words_of(script)).values]
        # In a script, a word that starts with $ only says where the secret is.
        inner = [value for value in inner if not re.match(r"(\w+ +)?\$", value)]
        return cls._of([*(part for value in named for part in _parts(value)), *logins, *inner])

    @classmethod
    def of_any_program(cls, argv: Sequence[str]) -> "Secrets":
        guessed = (named or bare for named, bare in _IN_ANY_ARGUMENT.findall(" ".join(argv)))
        return cls.among([], argv) | cls._of(guessed)

    @classmethod
    def _of(cls, values: Iterable[str]) -> "Secrets":
        return cls(tuple(sorted({each for each in values if len(each) >= _SHORTEST}, key=lambda v: (-len(v), v))))

    def __or__(self, other: "Secrets") -> "Secrets":
        return self._of((*self.values, *other.values))

    @cached_property
    def pattern(self) -> str:
        """An RE2 pattern for bytes that matches each value, plain or escaped. Empty if there are no values."""
        return "|".join("".join(map(_spellings, value)) for value in self.values)

    @cached_property
    def _regex(self) -> Any:
        from harness.linear_regex import compile_for_bytes  # imports RE2

        return compile_for_bytes(self.pattern)

    def hide(self, text: str) -> str:
        """Return the text without secrets, and with as many lines as before."""
        if self.values:
            text = self.hide_values(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")
        return hide_logins(text)

    def hide_values(self, data: bytes, keep: Keep = lambda start, end: False) -> bytes:
        """Hide the known values, except those that `keep` asks for. Logins in URLs are left to `hide_logins`."""
        pieces, done = [], 0
        for found in self._regex.finditer(data) if self.values else ():
            start, end = found.span()
            if not (_cuts_mark(data, start, end) or keep(start, end)):
                pieces += [data[done:start], _MARK, b"\n" * data.count(b"\n", start, end)]
                done = end
        return b"".join([*pieces, data[done:]])

    def hide_in(self, data: Any, key: str = "") -> Any:
        """Return a copy of a record's JSON data without secrets. `key` is the key that the data is stored under."""
        if key == "fingerprint":
            return data
        if isinstance(data, dict) and key in ("env", "options"):
            return {name: HIDDEN if is_secret(name, value) else self.hide(value) for name, value in data.items()}
        if isinstance(data, dict):
            ids = _RECORD_IDS.get(key, ())
            return {name: value if name in ids else self.hide_in(value, name) for name, value in data.items()}
        if isinstance(data, list) and key in _COMMAND_LINES:
            return self.hide_in_command(data)
        if isinstance(data, list):
            return [self.hide_in(item, key) for item in data]
        return self.hide(data) if isinstance(data, str) and key in _FREE_TEXT else data

    def hide_in_command(self, words: Sequence[str]) -> list[str]:
        """Hide the known values in a command line, and the value of each secret flag, however short."""
        return [self.hide_word(word, words[index - 1] if index else "") for index, word in enumerate(words)]

    def hide_word(self, word: str, previous: str) -> str:
        """Hide the secrets in one word of a command line."""
        if _secret_positions((previous, word)):
            return HIDDEN
        value = _value_in(word)
        return self.hide(word.removesuffix(value) + HIDDEN if value else word)


def _cuts_mark(data: bytes, start: int, end: int) -> bool:
    """Whether a match starts or ends inside an earlier `[hidden]`. Leaving it makes hiding idempotent."""
    reach = len(_MARK) - 1
    return any(data.find(_MARK, max(0, edge - reach), edge + reach) >= 0 for edge in (start, end))


def _secret_positions(args: Sequence[str]) -> list[int]:
    flagged = (index for index in range(1, len(args)) if _SECRET_FLAG.fullmatch(args[index - 1]))
    return [index for index in flagged if not re.fullmatch("--[a-z-]+", args[index])]


def _words_of(script: str) -> list[str]:
    """Split a script as a shell does. If its quotes do not match, split it at white space."""
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        return script.split()


def _value_in(word: str) -> str | None:
    """Return the secret of a word that holds both a name and a value."""
    if word.startswith("-hft "):
        return word.removeprefix("-hft ")
    if not (found := _NAMED_VALUE.fullmatch(word)):
        return None
    name, value = filter(None, found.groups())
    return value if (_SECRET_FLAG.fullmatch(name) if found[1] else is_secret(name, value)) else None


def _parts(value: str) -> Iterator[str]:
    """Yield a secret, and the parts that a program may print alone: its lines, a list's keys, a header's token."""
    yield value.strip()
    yield from map(str.strip, value.splitlines())
    if re.fullmatch(r"[\w.+/=-]+(,[\w.+/=-]+)+", value):
        yield from value.split(",")
    if scheme := re.fullmatch(r"(?:bearer|basic|token) +(\S+)", value, re.IGNORECASE):
        yield scheme[1]


def _logins_in(text: str) -> Iterator[str]:
    """Yield the passwords and tokens of the URLs in a text, as written and decoded."""
    for found in _IN_URL_OR_FLAG.finditer(text):
        user, colon, password = found[0].partition(":")
        if found["name"] or colon or len(user) > _LONGEST_USER_NAME:
            login = found[0].removeprefix(found["name"]) if found["name"] else password or user
            yield from (login, re.sub(r"(?:%[0-9A-Fa-f]{2})+", _percent_decoded, login))


def _percent_decoded(escapes: re.Match[str]) -> str:
    return bytes.fromhex(escapes[0].replace("%", "")).decode(errors="replace")


def _spellings(character: str) -> str:
    """Return a pattern for a character as JSON, repr, URLs and shells write it, escaped any number of times."""
    point, is_stray_byte = ord(character), "\udc80" <= character <= "\udcff"
    raw = character.encode(errors="surrogateescape" if is_stray_byte else "surrogatepass")
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    plain = "".join(rf"\x{byte:02x}" for byte in raw)
    escapes = ["".join(rf"\\+u{unit}" for unit in units), "".join(f"%(?:25)*{byte:02x}" for byte in raw)]
    if character.isascii() and character.isalnum():
        return f"(?:{plain}|(?i:{'|'.join(escapes)}))"
    escapes += [rf"\\+x{point:02x}", rf"\\+U{point:08x}", "".join(rf"\\+(?:x{byte:02x}|{byte:03o})" for byte in raw)]
    if character in _CONTROL_LETTERS:
        escapes.append(rf"\\+{_CONTROL_LETTERS[character]}")
    special = {
        "\n": r"(?:\r|\\+r)*(?:\n|\\+n)",  # a terminal adds the carriage return
        " ": r"\\* |\+",
        "'": r"""\\*'(?:\\*['"]){0,4}?""",  # shells write '"'"' or '\'', and YAML doubles it
        '"': r'\\*"(?:\\*")??',  # CSV doubles it
    }
    if is_stray_byte:
        plain += "|" + "".join(rf"\x{byte:02x}" for byte in character.encode(errors="surrogatepass"))
    literal = special.get(character, rf"\\*(?:{plain})")
    return f"(?:(?i:{'|'.join(escapes)})|{literal})"
