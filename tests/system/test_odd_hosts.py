"""Hosts whose file system or drivers behave in unusual ways."""

import subprocess

import pytest

from tests.support import runtimes
from tests.support.command import need_linux

# NFS turns flock into a lock on a byte range, which needs a descriptor that is open in the matching way.
NFS = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>
int flock(int file, int operation) {
    const int mode = fcntl(file, F_GETFL) & O_ACCMODE;
    if ((operation & LOCK_SH && mode == O_WRONLY) || (operation & LOCK_EX && mode == O_RDONLY)) {
        errno = EBADF;
        return -1;
    }
    return syscall(SYS_flock, file, operation);
}
"""


def test_the_cache_and_the_locks_on_nfs(harness, runnable_project, tmp_path):
    need_linux("the stand-in for NFS is preloaded")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "nfs.so"], input=NFS.encode(), check=True)
    env = {"LD_PRELOAD": str(tmp_path / "nfs.so"), "LLAMA_HARNESS_LOCK": str(tmp_path / "lock")}
    harness.verify("cpu", *runnable_project.flags, env=env, code=0)
    assert {each["state"] for each in harness("clean", "--all", "--json", env=env, code=0).json["entries"]} == {
        "removed"
    }


@pytest.mark.parametrize(("fault", "names"), [("wsl", ["NVIDIA GPU"] * 2), ("lost", ["Stand-in card"])])
def test_a_failing_nvml_does_not_stop_a_run(harness, stand_ins, tmp_path, fault, names):
    need_linux("NVML is for Linux")
    env = {"LD_LIBRARY_PATH": str(runtimes.build_nvml(tmp_path / "nvml")), "STAND_IN_CARDS": "card,card"}
    result = harness.verify("cpu", "--bin-dir", stand_ins.bin_dir, env=env | {"STAND_IN_NVML": fault}, code=0)
    assert [gpu["name"] for gpu in result.json["host"]["gpus"]] == names
