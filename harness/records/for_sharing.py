"""Pack run folders for a bug report, without the names of users and of this host."""

import getpass
import json
import os
import platform
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness.records import store
from harness.system import files, tar_files
from harness.system.host import ask

_HOME = re.compile(rb"/(?:home|Users)/(?:[^/\n\"\\]{1,64}(?=/)|[^/\s\"'\\]+)")
# A name may be an ordinary word, such as `test` or `cuda`. So it is replaced only in a folder's name or an address.
_MAY_HOLD_A_NAME = re.compile(
    rb"/[^/\s\"]+(?=/)|(?<![^\s\"])[^/\s\"]+(?=/bin\b)|[\w.-]+@[\w.-]+"
    # A path's last part may be a folder too. The checks read the names of devices, programs and files with a suffix.
    rb"|(?P<last>(?<!/dev)/(?!llama\b|test-backend-ops)[^/\s\"@]++(?!@))"
)
_NOBODY = ("root", "user", "localhost")


def pack_runs(target: Path, folders: Sequence[Path], texts: Mapping[str, str]) -> None:
    """Write a .tar.gz. The copies are hashed and sealed again, so that they can be audited."""
    hide = _name_hider()
    with tempfile.TemporaryDirectory(prefix="llama-harness-") as name:
        root = Path(name)
        for filename, text in texts.items():
            (root / filename).write_bytes(hide(text.encode(errors="replace")))
        for folder in folders:
            _copy_run(folder, root / folder.name, hide)
        found = (path for path in sorted(root.rglob("*")) if path.is_file())
        tar_files.pack(target, {str(path.relative_to(root)): path for path in found})


def _copy_run(folder: Path, copy: Path, hide: Callable[[bytes], bytes]) -> None:
    copy.mkdir()
    data = json.loads((folder / store.RECORD).read_bytes())
    hidden = _in_texts(data, lambda text: hide(text.encode(errors="replace")).decode())
    assert isinstance(hidden, dict)
    for name in data["files"]:
        with (folder / name).open("rb") as source, (copy / name).open("wb") as target:
            target.writelines(map(hide, source))
    hidden["files"] = {name: files.sha256(copy / name) for name in data["files"]}
    (copy / store.RECORD).write_text(json.dumps(hidden | {"seal": store.seal_of(hidden)}, indent=2))


def _in_texts(data: object, change: Callable[[str], str]) -> object:
    if isinstance(data, dict):
        return {change(key) if "/" in key else key: _in_texts(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [_in_texts(each, change) for each in data]
    return change(data) if isinstance(data, str) else data


def _name_hider() -> Callable[[bytes], bytes]:
    home, host = ask(Path.home, Path("/")), platform.node()
    users = {ask(getpass.getuser, ""), home.name, *(os.environ.get(name, "") for name in ("USER", "SUDO_USER"))}
    words = dict.fromkeys((host, host.partition(".")[0]), "host") | dict.fromkeys(users, "user")
    names = {
        spelling.encode(errors="replace"): stand_in.encode()
        for name, stand_in in words.items()
        for spelling in (name, json.dumps(name)[1:-1])
        if name and name not in _NOBODY
    }
    any_name = rb"(?<![A-Za-z0-9])(?:%b)(?![A-Za-z])" % b"|".join(map(re.escape, sorted(names, key=len)[::-1]))
    before_no_suffix = any_name + rb"(?![\w.-]*\.\w)"

    def hide(text: bytes) -> bytes:
        text = _HOME.sub(b"/home/user", text)
        return _MAY_HOLD_A_NAME.sub(replace_names, text) if names else text

    def replace_names(place: re.Match[bytes]) -> bytes:
        return re.sub(before_no_suffix if place["last"] else any_name, lambda found: names[found[0]], place[0])

    return hide
