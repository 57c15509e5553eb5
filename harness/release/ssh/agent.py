"""A script that runs on a host, once for each request. It is sent over ssh, and uses the standard library alone.

A request is a line of JSON on stdin, and a reply is a line of JSON after MARK. The bytes of files follow either.
In the host's folder, blobs/ has each file by its hash, programs/ each installed harness, and jobs/ each command.
"""

from __future__ import annotations  # an old Python must get far enough to say that it is too old

import fcntl
import hashlib
import importlib.metadata
import json
import os
import platform
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

MARK = "llama-harness-agent:"
_KEPT_SECONDS = 30 * 86400
_PIECE = 1 << 20


def _reply(**fields: Any) -> None:
    sys.stdout.buffer.write(f"\n{MARK}{json.dumps(fields)}\n".encode())  # a profile may have printed half a line
    sys.stdout.buffer.flush()


def about(owner: str) -> None:
    """Also remove what has not been used for a month. A link in a job or a program counts as a use."""
    for path in (path for name in ("jobs", "programs", "blobs") for path in Path(name).iterdir()):
        status = path.lstat()
        if time.time() - status.st_ctime > _KEPT_SECONDS and (path.is_dir() or status.st_nlink == 1):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    jobs = [job for job in Path("jobs").glob(f"{owner}-*") if (job / "job.json").exists() and not _is_running(job)]
    _reply(
        platform=f"{platform.system()}-{platform.machine()}",
        python="{}.{}".format(*sys.version_info),
        packages={
            each.metadata["Name"] or "": each.version for each in reversed(list(importlib.metadata.distributions()))
        },
        ended={job.name: (job / "done").exists() for job in jobs},
    )


def lacking(files: dict[str, tuple[int, str]], folders: list[str]) -> None:
    """`files` has the size and the controller's path of each hash. A large one may be here already."""
    found = []
    for digest, (size, path) in files.items():
        blob = Path("blobs", digest)
        if blob.is_symlink() and _sha256(blob.resolve()) != digest:
            blob.unlink()
        places = [Path(path), *(Path(each).expanduser() / Path(path).name for each in folders)] if size > _PIECE else []
        if not blob.exists():
            own = next((each for each in places if _size(each) == size and _sha256(each) == digest), None)
            with suppress(FileExistsError):  # hosts may share a home
                blob.symlink_to(own.absolute()) if own else found.append(digest)
    _reply(lacking=found)


def _size(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None


def _sha256(path: Path) -> str | None:
    """The hash is remembered while the file stays as it is."""
    with suppress(OSError), path.open("rb") as file:
        status, digest = os.fstat(file.fileno()), hashlib.sha256()
        note = Path("blobs", f"of-{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}")
        if not _size(note):
            while piece := file.read(_PIECE):
                digest.update(piece)
            note.write_text(digest.hexdigest())
        return note.read_text()
    return None


def put(sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        scratch, digest, left = Path("blobs", f"{os.getpid()}.part"), hashlib.sha256(), size
        try:
            with scratch.open("wb") as file:
                while left and (piece := sys.stdin.buffer.read(min(left, _PIECE))):
                    left -= file.write(piece)
                    digest.update(piece)
            if digest.hexdigest() != name:
                raise OSError("a file changed while it was sent")
            scratch.chmod(0o500)
            scratch.replace(Path("blobs", name))
        finally:
            scratch.unlink(missing_ok=True)
    _reply()


def _link(files: dict[str, str], folder: Path) -> None:
    for name, digest in files.items():
        blob, path = Path("blobs", digest), folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.symlink_to(blob.resolve()) if blob.is_symlink() else os.link(blob, path)


def start(name: str, job: dict[str, Any], source: str) -> None:
    """Start a job that outlives this connection, unless it was started before."""
    folder, program = Path("jobs", name).absolute(), Path("programs", job["program"]).absolute()
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("a") as lock, suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (folder / "job.json").exists():
            _link(job["program_files"], program)
            program.touch()
            _link(job["files"], folder)
            for file, text in {**job["texts"], "agent.py": source, "job.json": json.dumps(job)}.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_text(text, encoding="utf-8")
            _detach(folder, program, lock.fileno())
    _reply()


def _detach(folder: Path, program: Path, lock: int) -> None:
    """The job keeps the lock until it ends."""
    with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "pass_fds": [lock]}
        child = subprocess.Popen([sys.executable, "agent.py", program], cwd=folder, start_new_session=True, **streams)
    (folder / "pid").write_text(str(child.pid))


def _run(program: Path) -> None:
    job = json.loads(Path("job.json").read_text(encoding="utf-8"))
    with (program / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runpy.run_path(str(program / "harness/harness/bundles/launcher.py"))["install"](job["program_files"], program)
    signal.signal(signal.SIGTERM, lambda *_: None)  # the harness gets it too, and is waited for
    args = [os.path.expanduser(word) for word in job["args"]]  # noqa: PTH111
    argv = [str(program / "venv/bin/python"), "-P", "-m", "harness", *args]
    done = subprocess.run(argv, env={**os.environ, **job["env"]}, close_fds=False)  # it holds the job's lock too
    Path("job.json").write_text("{}")  # this and the recipes may hold secrets
    shutil.rmtree("recipes")
    if done.returncode in range(5):
        Path("done").touch()


def _is_running(job: Path) -> bool:
    try:
        with (job / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _last_lines(job: Path, count: int) -> str:
    with suppress(OSError), (job / "err").open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 2000))
        return " ".join(file.read().decode(errors="replace").strip().splitlines()[-count:])
    return ""


def follow(name: str) -> None:
    while _is_running(job := Path("jobs", name)):
        _reply(line=_last_lines(job, 1))
        time.sleep(0.5)
    _reply(line="")


def cancel(owner: str) -> None:
    jobs, deadline = list(Path("jobs").glob(f"{owner}-*")), time.monotonic() + 20
    for number in (signal.SIGTERM, signal.SIGKILL):
        for job in filter(_is_running, jobs):
            with suppress(ProcessLookupError):
                os.killpg(int((job / "pid").read_text()), number)
        while any(map(_is_running, jobs)) and time.monotonic() < deadline:
            time.sleep(0.1)
    _reply()


def fetch(name: str) -> None:
    job = Path("jobs", name)
    for path in sorted(each for each in job.glob("logs/*/*") if each.is_file()):
        with path.open("rb") as file:
            _reply(run=path.parent.name, file=path.name, size=os.fstat(file.fileno()).st_size)
            shutil.copyfileobj(file, sys.stdout.buffer)
    _reply(printed=(job / "out").read_text(errors="replace") if _size(job / "out") else "", said=_last_lines(job, 2))


def forget(name: str) -> None:
    shutil.rmtree(Path("jobs", name), ignore_errors=True)
    _reply()


def _serve() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    try:
        home = Path(request.pop("folder")).expanduser()
        home.mkdir(0o700, parents=True, exist_ok=True)
        os.chdir(home)
        for name in ("blobs", "programs", "jobs"):
            Path(name).mkdir(0o700, exist_ok=True)
        known: list[Any] = [about, lacking, put, start, follow, cancel, fetch, forget]
        {each.__name__: each for each in known}[request.pop("do")](**request)
    except OSError as error:
        _reply(error=str(error))
    else:
        _reply(end=True)


if __name__ == "__main__":
    _run(Path(sys.argv[1])) if sys.argv[1:] else _serve()
