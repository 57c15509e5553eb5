"""A Debian system in a folder, and commands that run in it."""

import os
import subprocess
import sys
from pathlib import Path

from harness.system import cache
from tests.support.command import ROOT, lacking, need

_ENTER = """
root=$0
while [ "$1" != -- ]; do mkdir -p "$root$1" && mount --rbind "$1" "$root$1" || exit; shift; done
shift
exec chroot "$root" env -C "$PWD" "$@"
"""


def debian(suite, *packages):
    """Return the folder of a minimal system with these packages. It is kept in the cache."""
    if os.geteuid():
        lacking("making a Debian system needs root")
    root = cache.folder("tests") / "-".join([suite, *packages])[:100]
    if not root.exists():
        options = [f"--aptopt={path}" for path in Path("/etc/apt/apt.conf.d").glob("9*")]
        options += [f"--include={','.join(packages)}"] if packages else []
        scratch = root.with_name(f".{root.name}-{os.getpid()}")
        subprocess.run([need("mmdebstrap"), "--quiet", "--variant=apt", *options, suite, scratch], check=True)
        scratch.rename(root)
    return root


def inside(root, *folders):
    """The start of a command line that runs in the system, with this Python, the checkout, the cache and `folders`."""
    shared = dict.fromkeys(map(str, ("/proc", "/dev", "/sys", sys.base_prefix, ROOT, cache.root(), *folders)))
    return ["unshare", "-m", "sh", "-c", _ENTER, str(root), *(each for each in shared if each != "/usr"), "--"]
