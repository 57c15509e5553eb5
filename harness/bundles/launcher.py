"""Install the harness from the bundle that holds this file, and run it: python3 BUNDLE self-test RECIPE.

This file is the bundle's __main__.py, so it uses the standard library alone.
"""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import site
import subprocess
import sys
import venv
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, NoReturn

MANIFEST, MATRIX = "manifest.json", "recipes/matrix.yaml"
_USAGE, _PREREQUISITE = 2, 3
_SWITCHES = ("--deep", "--json", "--keep-serving", "--trust-record", "--server", "--help")
_COPY_AGAIN = "Copy the bundle again, and compare its SHA-256 with the one that `bundle` printed."


def main() -> None:
    bundle, args = Path(sys.argv[0]).absolute(), sys.argv[1:]
    try:
        with zipfile.ZipFile(bundle) as archive:
            text = archive.read(MANIFEST)
            manifest = json.loads(text)
            _check_host(manifest)
            folder = Path.cwd() / f"llama-harness-{hashlib.sha256(text).hexdigest()[:12]}"
            folder.mkdir(exist_ok=True)
            with (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                _unpack(archive, manifest["files"], folder)
                install(manifest["files"], folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError) as error:
        _stop(_USAGE, f"{bundle.name} is damaged: {error}", _COPY_AGAIN)
    except OSError as error:
        _stop(_PREREQUISITE, str(error), "Run the bundle from a folder that you can write to, with enough free space.")
    python = str(folder / "venv/bin/python")
    os.execv(python, [python, "-P", "-m", "harness", *_with_own_recipe(args, manifest["recipes"], folder)])


def _stop(status: int, summary: str, hint: str) -> NoReturn:
    print(f"error: {summary}\ntry: {hint}", file=sys.stderr)
    sys.exit(status)


def _check_host(manifest: dict[str, Any]) -> None:
    system = {"Darwin": "macos"}.get(platform.system(), platform.system().lower())
    here = (f"{system}-{platform.machine()}", "{}.{}".format(*sys.version_info))
    if here != (wanted := (manifest["platform"], manifest["python"])):
        summary = "the bundle is for {} with Python {}, and this is {} with Python {}".format(*wanted, *here)
        _stop(_PREREQUISITE, summary, "Make it again with --platform {} --python-version {}.".format(*here))


def _sha256(file: IO[bytes]) -> str:
    with file:
        digest = hashlib.sha256()
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _unpack(archive: zipfile.ZipFile, hashes: dict[str, str], folder: Path) -> None:
    """Check every part on every start, and unpack those that are missing or changed."""
    for name, digest in hashes.items():
        path = folder / name
        if not (path.is_file() and _sha256(path.open("rb")) == digest):
            path = Path(archive.extract(name, folder))
            if _sha256(path.open("rb")) != digest:
                path.unlink()
                raise ValueError(f"{name} does not have its hash")
            path.chmod(0o755)  # a zip file does not keep which are programs


def install(hashes: dict[str, str], folder: Path) -> None:
    home, stamp = folder / "venv", folder / "venv/installed-by"
    if stamp.is_file() and stamp.read_text() == f"{sys.executable} {folder}":
        return
    print(f"Installing llama-harness in {folder}", file=sys.stderr)
    # Debian's Python can make an environment, but not put pip into it.
    venv.create(home, clear=True, symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    outer = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else ())]
    (packages / "outer.pth").write_text("".join(f"{each}\n" for each in outer))  # for the wheels that were left out
    wheels = [folder / name for name in hashes if name.startswith("wheels/")]
    pip = next(([f"{each}/pip"] for each in wheels if each.name.startswith("pip-")), ["-m", "pip"])
    command = [str(home / "bin/python"), *pip, "--isolated", "install", "--no-index", "--disable-pip-version-check"]
    if wheels:
        _run([*command, "--no-deps", "--ignore-installed", *map(str, wheels)], home)
    # pip writes into a folder that it builds, and this one must keep its hashes.
    source = shutil.copytree(folder / "harness", home / "source", copy_function=shutil.copyfile)
    _run([*command, "--no-build-isolation", str(source)], home)
    stamp.write_text(f"{sys.executable} {folder}")


def _run(argv: list[str], home: Path) -> None:
    env = {**os.environ, "PIP_CONFIG_FILE": os.devnull, "PATH": f"{home}/bin{os.pathsep}{os.environ.get('PATH', '')}"}
    done = subprocess.run(argv, env=env, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = " ".join(done.stderr.strip().splitlines()[-3:])
        _stop(_PREREQUISITE, f"pip could not install the bundle: {said}", "Make it with a current list for --have.")


def _with_own_recipe(args: list[str], recipes: list[str], folder: Path) -> list[str]:
    """Put the bundle's recipe, which has the bundle's source, in place of its name. The first is the default."""
    if not recipes:  # it is of a matrix
        return (
            [args[0], str(folder / MATRIX), *args[1:]]
            if args[:1] in (["matrix"], ["doctor"], ["gate"], ["report"])
            else args or ["--help"]
        )
    if args[:1] not in (["verify"], ["self-test"], ["build"], ["bench"], ["tune"], ["doctor"]):
        return args or ["--help"]
    command, *rest = args
    place = next((n for n, word in enumerate(rest) if word[:1] != "-" and not (n and _takes_value(rest[n - 1]))), None)
    paths = {name.lower(): str(folder / f"recipes/{name}.yaml") for name in recipes}
    if place is None:
        return [command, paths[recipes[0].lower()], *rest]
    rest[place] = paths.get(rest[place].lower(), rest[place])
    return [command, *rest]


def _takes_value(word: str) -> bool:
    return word.startswith("-") and "=" not in word and word not in _SWITCHES


if __name__ == "__main__":
    main()
