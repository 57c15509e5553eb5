"""Find secrets, and hide them in text and in JSON."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

HIDDEN = "[hidden]"
# Unlike a name such as hf_model_q4 or sk-llama-7b, a token has a long run of letters and digits.
_TOKEN = r"(?-i:(?:hf_(?:oauth_)?|sk-[\w-]{0,200}?)[A-Za-z0-9]{20})"
LOGIN_CLUE = (
    rf'{_TOKEN}|://[^/\s"]+@'
    r"|(?i:(?:[?&]\w{0,20}(?:token|key|password|secret|signature)|--hf.token|--api.key)=)"
)
"""An RE2 pattern that matches wherever `hide_logins` would change something."""

Keep = Callable[[int, int], bool]
"""Takes the start and the end of a secret in some bytes, and returns whether to leave it there."""
KeepIn = Callable[[bytes], Keep]

_SECRET_WORD = (
    r"(?:TOKEN|(?:API|ACCESS|PRIVATE|SECRET|SIGNING|LICENSE)[_-]?KEY|SECRET|(?:PG)?PASSWORD|PASSWD|PASS|PAT|CREDENTIALS?"
    r"|AUTH(?:ORIZATION)?|HFT)"
)
_SECRET_NAME = re.compile(rf"(^|[_-]){_SECRET_WORD}([_-]|$)", re.IGNORECASE)
_SECRET_FLAG = re.compile(rf"-hft|--(?!no[_-])(?:[\w-]*[_-])?{_SECRET_WORD}", re.IGNORECASE)
_USER_FLAG = re.compile(r"-[fikLsSv]*[uU]|--(?:proxy-)?user")
# NAME:PASSWORD, and not a URL, a port on this host or the ids of a user and a group.
_LOGIN = r"(?!(?:[\d.]+|localhost):\d+$)[^\s:/=]*:(?!//).*"
_FLAG_WITH_LOGIN = re.compile(rf"(?:-[uU] ?|--(?:proxy-)?user[= ])({_LOGIN})")
# --flag=VALUE, NAME=VALUE, -DNAME=VALUE and an HTTP header. Lower-case names are left out: --override-kv has those.
_NAMED_VALUE = re.compile(r"(--[\w-]+)[= ](.+)|(?:-D)?([A-Z][A-Z\d_]*)=(.+)|([A-Za-z][\w-]*): +(.+)", re.DOTALL)
_EVIDENT = re.compile(
    # Over HTTP a token often stands where the user name does. Over SSH a lone name is only a name.
    r"(?<=http://)[^/\s\"]+(?=@)|(?<=https://)[^/\s\"]+(?=@)|(?<=://)[^/\s\":]*:[^/\s\"]+(?=@)"
    r"|(?P<name>[?&]\w{0,20}(?:token|key|password|secret|signature)=|--(?:hf[_-]token|api[_-]key)=)[^&\s\"'\\]+"
    # A token is a word of its own, perhaps after an escape or a colour code. It is no part of a path or a file's name.
    rf"|(?:(?<![\w/-])|(?<=\\[nrt]|\dm)|(?<=%20|%3D)){_TOKEN}[\w-]{{0,400}}+(?![\w/-]|\.\w)",
    re.IGNORECASE,
)
# Any program's arguments can be code, JSON or settings of its own.
_IN_ANY_ARGUMENT = re.compile(
    rf"""(?:(?<![a-z])(?:{_SECRET_WORD}|key)["']?\s*[=:]|--[\w-]*key\s)\s*["']?([^\s"',;)}}$][^\s"',;)}}]*)""",
    re.IGNORECASE,
)
_SETTING = re.compile(r"(?<![^\r\n])([ \t;#]*([\w.-]+)[ \t]*=[ \t]*)([^\r\n]*)")
_TAKES_SCRIPT = re.compile(r"-[a-z]*c")
_JSON_TOKEN = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|[{}[]')
_COMMAND_LINES = ("args", "argv", "client", "command")
_LOG_MESSAGES = ("msg", "log", "MESSAGE", "message")
# In the harness's own JSON, only what is under these keys can hold what a user or a program wrote.
_USER_TEXT = re.compile(
    r"(?:^|_)(?:path|url|from|origin|argv|arg|command|client|cwd|env|option|repl(?:y|ies)|thinking|error|because|text"
    r"|content|prompt|answer|message|template|body|sent|response|output|detail|summary|hint|gap|notice|finding"
    r"|subject|difference)s?$"
)
_HASH_KEY = re.compile(r"sha\d*$|hash|digest|commit|fingerprint|^(?:loaded|files|inputs|outputs)$|^/")
_ENUM_KEY = re.compile(r"(?:^|_)(?:type|level|role|status|kind|reason|format|object|match|class|stage|origin|subject)$")
_ENDPOINT = re.compile(r"/v1(?:/[a-z]+)+|/(?:apply-template|lora-adapters|(?:de)?tokenize|completions?)")
# A shorter value would match innocent text. Such values are still hidden where their place identifies them.
_SHORTEST = 8
# A shell often has harmless variables such as CACHE_KEY, whose values also occur in paths.
_SHORTEST_KEY_IN_SHELL = 16
_LONGEST_USER_NAME = 15
_CONTROL_LETTERS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_MARK = HIDDEN.encode()


def hide_logins(text: str) -> str:
    """Hide what is a secret by its form: a login in a URL, a flag written with `=`, and an `hf_` or `sk-` token."""
    if not ("=" in text or "://" in text or "hf_" in text or "sk-" in text):  # far quicker than the pattern
        return text
    return _EVIDENT.sub(lambda found: f"{found['name'] or ''}{HIDDEN}", text)


def hide_settings(ini: str) -> str:
    """Hide the values of an INI file's secret keys, including keys that are commented out."""
    return _SETTING.sub(lambda line: line[1] + HIDDEN if is_secret(line[2], line[3]) else line[0], ini)


def is_secret(name: str, value: str, shortest_key: int = _SHORTEST) -> bool:
    """Whether a variable's name marks its value as a secret. The path of a file that holds a secret is none.

    A name that only ends in KEY, as SORT_KEY does, needs a value of `shortest_key` characters.
    """
    name = name.upper().replace("-", "_")
    is_marked = _SECRET_NAME.search(name) or (name.endswith("_KEY") and len(value) >= shortest_key)
    return bool(is_marked and value) and not name.endswith(("_PATH", "_FILE", "_DIR", "_SOCK"))


class _JsonString(NamedTuple):
    text: str
    keys: tuple[str, ...]
    """The keys of the objects around the string, outermost first."""
    previous: str | None
    """The string before it in a list, as in a command line. Empty for the first, and `None` outside a list."""


@dataclass(frozen=True, repr=False)
class Secrets:
    """The values to hide, longest first."""

    values: tuple[str, ...]

    @classmethod
    def among(cls, environments: Iterable[Mapping[str, str]], args: Sequence[str]) -> "Secrets":
        """Collect the secrets in some variables and in a command line."""
        variables = [variable for env in environments for variable in env.items()]
        named = [value for name, value in variables if is_secret(name, value)]
        given = {word: value for previous, word in pairwise(("", *args)) if (value := _secret_in(word, previous))}
        # llama.cpp quotes an argument that it does not know with dashes for underscores.
        named += [*given.values(), *(value.replace("_", "-") for word, value in given.items() if value != word)]
        logins = [login for text in (*(value for _, value in variables), *args) for login in _logins_in(text)]
        scripts = [word for flag, word in pairwise(args) if _TAKES_SCRIPT.fullmatch(flag)]
        inner = [value for script in scripts for value in cls.among([], _words_of(script)).values]
        # In a script, a word that starts with $ only says where the secret is.
        inner = [value for value in inner if not re.match(r"(\w+ +|\S*:)?\$", value)]
        return cls._of([*(part for value in named for part in _parts(value)), *logins, *inner])

    @classmethod
    def of_shell(cls, env: Mapping[str, str]) -> "Secrets":
        marked = {name: value for name, value in env.items() if is_secret(name, value, _SHORTEST_KEY_IN_SHELL)}
        return cls.among([marked], ()) | cls._of(login for value in env.values() for login in _logins_in(value))

    @classmethod
    def of_any_program(cls, argv: Sequence[str]) -> "Secrets":
        return cls.among([], argv) | cls._of(_IN_ANY_ARGUMENT.findall(" ".join(argv)))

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

    def hide(self, text: str, keep_in: KeepIn | None = None) -> str:
        """Return the text without secrets, and with as many lines as before."""
        if self.values:
            text = self.hide_values(text.encode(errors="surrogatepass"), keep_in).decode(errors="surrogatepass")
        return hide_logins(text)

    def hide_values(self, data: bytes, keep_in: KeepIn | None = None) -> bytes:
        """Hide the known values, except those that `keep_in` asks for. Logins and tokens are left to `hide_logins`."""
        pieces, done = [], 0
        for found in self._regex.finditer(data) if self.values else ():
            start, end = found.span()
            if not (_cuts_mark(data, start, end) or (keep_in and keep_in(data)(start, end))):
                pieces += [data[done:start], _MARK, b"\n" * data.count(b"\n", start, end)]
                done = end
        return b"".join([*pieces, data[done:]])

    def hide_in(self, data: Any, key: str = "") -> Any:
        """Return a copy of a record's JSON data without secrets. `key` is the key that the data is stored under."""
        return json.loads(self.hide_in_json(json.dumps({key: data}), is_ours=True))[key]

    def hide_in_json(self, text: str, *, is_ours: bool, keep_in: KeepIn | None = None) -> str:
        """Hide the secrets in the strings of valid JSON. Its keys, numbers and layout stay.

        `is_ours` says that the harness chose the keys. `keep_in` applies to the messages of a log.
        """

        def change(value: _JsonString) -> str:
            parent, key = ("", "", *value.keys)[-2:]
            if is_ours and "fingerprint" in value.keys:
                return value.text
            if parent in ("env", "options"):
                return HIDDEN if is_secret(key, value.text) else self.hide(value.text)
            if (is_ours and not _is_user_text(value.keys)) or _is_fact(value):
                return hide_logins(value.text)
            if key in _COMMAND_LINES and value.previous is not None:
                return self._hide_word(value.text, value.previous)
            if key in ("answer", "body", "response") and is_json(value.text):  # as a server sent it
                return self.hide_in_json(value.text, is_ours=False)
            return self.hide(value.text, keep_in if key in _LOG_MESSAGES else None)

        return _replace_strings(text, change)

    def hide_in_command(self, words: Sequence[str]) -> list[str]:
        """Hide the known values in a command line, and the value of each secret flag, however short."""
        return [self._hide_word(word, previous) for previous, word in pairwise(("", *words))]

    def _hide_word(self, word: str, previous: str) -> str:
        value = _secret_in(word, previous)
        return self.hide(word if value is None else word.removesuffix(value) + HIDDEN)


def is_json(text: str) -> bool:
    """Whether a text is a whole JSON object or list."""
    try:
        return isinstance(json.loads(text, parse_int=str), dict | list)
    except (ValueError, RecursionError):
        return False


def _replace_strings(text: str, change: Callable[[_JsonString], str]) -> str:
    """Return valid JSON with each string that is not a key passed through `change`."""
    keys: list[str] = []
    previous: str | None = None

    def visit(token: re.Match[str]) -> str:
        nonlocal previous
        before, previous = previous, "" if token[0] == "[" else None
        if token[0] == "{":
            keys.append("")
        elif token[0] == "}":
            keys.pop()
        elif token[2]:
            keys[-1] = _unquoted(token[1])
        elif token[1]:
            previous = _unquoted(token[1])
            if (changed := change(_JsonString(previous, tuple(keys), before))) != previous:
                return json.dumps(changed)
        return token[0]

    return _JSON_TOKEN.sub(visit, text)


def _unquoted(string: str) -> str:
    return str(json.loads(string)) if "\\" in string else string[1:-1]


@lru_cache(maxsize=1024)
def _is_user_text(keys: tuple[str, ...]) -> bool:
    return any(map(_USER_TEXT.search, keys))


def _is_fact(value: _JsonString) -> bool:
    """Whether a string is a hash, one of a fixed set of words, an endpoint or llama.cpp's name for a device."""
    key = value.keys[-1] if value.keys else ""
    return bool(
        (re.fullmatch("[0-9a-f]{7,}", value.text) and any(map(_HASH_KEY.search, value.keys)))
        or (_ENUM_KEY.search(key) and re.fullmatch(r"[a-z]+(?:[._-][a-z]+)*", value.text))
        or (key == "path" and _ENDPOINT.fullmatch(value.text))
        or value.keys[:2] == ("data", "rows")
    )


def _cuts_mark(data: bytes, start: int, end: int) -> bool:
    """Whether a match starts or ends inside an earlier `[hidden]`. Leaving it makes hiding idempotent."""
    reach = len(_MARK) - 1
    return any(data.find(_MARK, max(0, edge - reach), edge + reach) >= 0 for edge in (start, end))


def _words_of(script: str) -> list[str]:
    """Split a script as a shell does. If its quotes do not match, split it at white space."""
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        return script.split()


def _secret_in(word: str, previous: str) -> str | None:
    """Return the secret that a word of a command line is, or ends with."""
    if _SECRET_FLAG.fullmatch(previous) and not re.fullmatch("--[a-z-]+", word):
        return word
    if login := _FLAG_WITH_LOGIN.fullmatch(f"-u{word}" if _USER_FLAG.fullmatch(previous) else word):
        return login[1]
    if word.startswith("-hft "):
        return word.removeprefix("-hft ")
    if not (found := _NAMED_VALUE.fullmatch(word)):
        return None
    name, value = filter(None, found.groups())
    return value if (_SECRET_FLAG.fullmatch(name) if found[1] else is_secret(name, value)) else None


def _parts(value: str) -> Iterator[str]:
    """Yield a secret, and the parts that a program may print alone, such as a header's token or a password."""
    yield value.strip()
    yield from map(str.strip, value.splitlines())
    if re.fullmatch(r"[\w.+/=-]+(,[\w.+/=-]+)+", value):
        yield from value.split(",")
    if scheme := re.fullmatch(r"(?:bearer|basic|token) +(\S+)", value, re.IGNORECASE):
        yield scheme[1]
    if re.fullmatch(_LOGIN, value):
        yield value.partition(":")[2] or value.removesuffix(":")


def _logins_in(text: str) -> Iterator[str]:
    """Yield the passwords and tokens that `hide_logins` finds in a text, as written and decoded."""
    for found in _EVIDENT.finditer(text):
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
