"""The environment of child processes: inherited, without hidden inputs to llama.cpp or git."""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from harness.backends import BACKENDS, SetupScript
from harness.system import process

_HIDDEN_INPUT = re.compile(r"(LLAMA_(?!HARNESS_)|GGML_|AIP_|MTMD_)")
# Set inside a git hook, these would point our git commands at the user's repository.
_GIT_REPOSITORY = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|NAMESPACE|PREFIX|SHALLOW_FILE|GRAFT_FILE|(ALTERNATE_)?OBJECT_DIR.*)$"
)
_PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_LIBRARY_PATH", "DYLD_INSERT_LIBRARIES")


def for_child(settings: Mapping[str, str]) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not (_HIDDEN_INPUT.match(k) or _GIT_REPOSITORY.match(k))}
    return {**kept, **settings}


def for_backend(backend: str, settings: Mapping[str, str]) -> dict[str, str]:
    """Return `for_child`'s environment, after sourcing the backend's setup script if it has one."""
    script = BACKENDS[backend].setup_script
    return _after_sourcing(script, for_child(settings)) if script else for_child(settings)


def _after_sourcing(script: SetupScript, env: dict[str, str]) -> dict[str, str]:
    """Return `env` unchanged if the script is missing, fails, or has been sourced already."""
    homes = [env[script.home_variable]] if env.get(script.home_variable) else script.homes
    paths = [path for home in homes if (path := Path(home).expanduser() / script.name).is_file()]
    if env.get(script.done_variable) or not paths:
        return env
    # Intel's script reads the shell's arguments as its own, so they are cleared first. It refuses to run if it is $0.
    shell = 's=$1 p=$2 c=$3; set --; source "$s" >/dev/null && "$p" -I -c "$c"'
    argv: process.Argv = ["bash", "-c", shell, "bash", paths[0], sys.executable, _PRINT_ENVIRONMENT]
    done = process.run(argv, env=env, timeout=120)
    return dict(json.loads(done.last_line)) if done.ok and done.last_line.startswith("{") else env


def hidden_inputs(settings: Mapping[str, str]) -> list[str]:
    """The names that `for_child` removes from the shell's environment because llama.cpp would read them."""
    return sorted(name for name in os.environ if _HIDDEN_INPUT.match(name) and name not in settings)


def steering(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that steer llama.cpp, a driver or the loader."""
    return for_record(env, {name: value for name, value in env.items() if _HIDDEN_INPUT.match(name)})


def for_record(env: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """The recipe's variables and the drivers'. The rest of an environment is private."""
    drivers = (name for backend in BACKENDS.values() for name in backend.driver_variables)
    return {name: env[name] for name in sorted({*settings, *drivers, *_LOADER_VARIABLES}) if name in env}
