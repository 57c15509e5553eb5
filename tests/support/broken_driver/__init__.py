"""Lavapipe with a planted bug: `harness.verify("vulkan-software", settings=[planted("rope-sine-as-tanh", folder)])`."""

import os
import subprocess
from pathlib import Path

from tests.support.broken_driver.bugs import BUGS


def build(bug, folder):
    """Compile the library that, preloaded, gives the driver this bug."""
    library = Path(folder).resolve() / f"{bug.name}.so"
    macros = {"KERNELS": f'"{bug.kernels}"', "WHEN": bug.when, "SHADER": bug.shader, "DISPATCH": bug.dispatch}
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", *(f"-D{name}={text}" for name, text in macros.items())]
    source = Path(__file__).with_name("shim.c")
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library, "-ldl", "-lpthread"], check=True)
    return library


def planted(name, folder):
    """The recipe's setting that plants the bug of this name."""
    return f"run.env.LD_PRELOAD={build(BUGS[name], folder)}"
