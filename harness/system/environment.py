"""The environment that children get: inherited, less what would steer llama.cpp or git unseen."""

import os
import re
from collections.abc import Mapping

from harness.backends import BACKENDS
from harness.toolkits.sycl import with_oneapi

_HIDDEN_INPUT = re.compile(r"(LLAMA_(?!HARNESS_)|GGML_|AIP_|MTMD_)")
# Set inside a git hook, these would point our git commands at the user's repository.
_GIT_REPOSITORY = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|NAMESPACE|PREFIX|SHALLOW_FILE|GRAFT_FILE|(ALTERNATE_)?OBJECT_DIR.*)$"
)
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_LIBRARY_PATH", "DYLD_INSERT_LIBRARIES")


def for_child(settings: Mapping[str, str]) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not (_HIDDEN_INPUT.match(k) or _GIT_REPOSITORY.match(k))}
    return {**kept, **settings}


def for_backend(backend: str, settings: Mapping[str, str]) -> dict[str, str]:
    """The same, with what the backend's toolkit expects to have been set up."""
    return with_oneapi(for_child(settings)) if backend == "sycl" else for_child(settings)


def hidden_inputs(settings: Mapping[str, str]) -> list[str]:
    """The names that `for_child` removes from the shell's environment because llama.cpp would read them."""
    return sorted(name for name in os.environ if _HIDDEN_INPUT.match(name) and name not in settings)


def for_record(env: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """The recipe's variables and the drivers'. The rest of an environment is private."""
    drivers = (name for backend in BACKENDS.values() for name in backend.driver_variables)
    return {name: env[name] for name in sorted({*settings, *drivers, *_LOADER_VARIABLES}) if name in env}
