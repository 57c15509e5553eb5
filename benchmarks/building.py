"""Builds from empty caches, beside CMake and Ninja by hand."""

import os
import re
import subprocess
from pathlib import Path

import ninja

from benchmarks.common import harness, report, source_tree, timed
from harness import load_recipe
from harness.builds.toolchain import find_toolchain
from tests.support.history import plant


def build(folder):
    clone = folder / "clone"
    (edited,) = plant(source_tree(), clone, [None])

    def verified(name, *args):
        """The seconds that it took, and whether each source file came from the compiler cache."""
        log = folder / f"{name}.stats"
        caches = {"LLAMA_HARNESS_CACHE": folder / "cache", "CCACHE_DIR": folder / "ccache", "CCACHE_STATSLOG": log}
        seconds, record = timed(harness, folder, "verify", *args, "--source", clone, env=os.environ | caches)
        assert record["verdict"] == "pass"
        assert not record["build"]["reused"]
        entries = re.findall(r"^# (.*)\n((?:\w+\n)+)", log.read_text(), re.MULTILINE)
        # CMake's own trial compiles are not objects of the build.
        kept = (entry for entry in entries if not re.search("CMakeScratch|CMakeTmp", entry[0]))
        return seconds, {source.replace(str(folder), ""): "_cache_hit" in results for source, results in kept}

    cold, host_objects = verified("cold", "cpu")
    seconds, second = verified("second", "vulkan-software")
    hits = sum(second.get(source, False) for source in host_objects)
    found = f"{hits} of {len(host_objects)} host objects from the cache, {seconds:.0f} s"
    yield report("a second backend", found, "90%", hits >= 0.9 * len(host_objects))

    seconds, _ = verified("next", "cpu", "--pin", edited)
    found = f"{seconds:.0f} s, {seconds / cold:.3f} of the cold build's {cold:.0f} s"
    yield report("the next commit", found, "at most 0.1", seconds <= 0.1 * cold)

    plain, _ = timed(by_hand, clone)
    found = f"{cold:.0f} s, {cold / plain:.3f} times the {plain:.0f} s by hand"
    yield report("a cold build, to the verdict", found, "at most 1.05 times", cold <= 1.05 * plain)


def by_hand(tree):
    cmake, jobs = find_toolchain(load_recipe("cpu")).cmake, str(len(os.sched_getaffinity(0)))
    # The web UI would be downloaded, and the harness builds none either.
    options = ["-DGGML_CCACHE=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_BUILD_UI=OFF"]
    options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={Path(ninja.BIN_DIR, 'ninja')}", "-DCMAKE_BUILD_TYPE=Release"]
    for args in (["-B", "build", *options], ["--build", "build", "--target", "llama-cli", "--parallel", jobs]):
        subprocess.run([cmake, *args], cwd=tree, check=True, capture_output=True)
