"""Container images that are made from this host's files, and a Podman that needs no daemon, registry or cgroup."""

import os
import re
import subprocess
import tarfile
from contextlib import contextmanager

from tests.support.command import lacking, need, need_linux

CONFIG = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""


class Podman:
    def __init__(self, folder):
        self.folder = folder
        self.env = {
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "LLAMA_HARNESS_ENGINE": "podman",
        }

    def __call__(self, *args):
        return subprocess.check_output(["podman", *map(str, args)], env=os.environ | self.env, text=True).strip()

    def containers(self):
        return self("ps", "--all", "--quiet").split()

    def image(self, name, programs=None, *changes, shell=True, files=None):
        """Import the folder `programs` as /app, with the system libraries that it needs. Return the image's id."""
        shells = ["/bin/sh"] if shell else []
        used = [*(programs.glob("l*") if programs else ()), *shells]
        listed = subprocess.run(["ldd", *used], capture_output=True, text=True, check=False).stdout
        system = {*re.findall(r"\s(/(?:usr/)?lib\S+) \(0x", listed), *shells}
        with tarfile.open(archive := self.folder / "image.tar", "w") as tar:
            for path in system:
                tar.add(os.path.realpath(path), path)
            for place, path in {**({"app": programs} if programs else {}), **(files or {})}.items():
                tar.add(path, place)
        self("import", "--quiet", *(f"--change={each}" for each in changes), archive, name)
        return self("image", "inspect", "--format={{.Id}}", name)


@contextmanager
def podman_in(folder):
    need_linux("only on Linux can a container's process be examined")
    need("podman"), need("runc")
    if os.geteuid():
        lacking("this setup of Podman needs root")
    (folder / "containers.conf").write_text(CONFIG)
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/graph"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(storage)
    podman = Podman(folder)
    try:
        yield podman
    finally:
        podman("rm", "--all", "--force", "--time=0")
