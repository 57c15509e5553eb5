"""Intel's oneAPI environment, which SYCL needs both to build and to run."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from harness.system import process

_HOMES = ("/opt/intel/oneapi", "~/intel/oneapi")
_PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"


def with_oneapi(env: Mapping[str, str]) -> dict[str, str]:
    """The environment after setvars.sh, unless the shell has sourced that already or there is none."""
    homes = [env["ONEAPI_ROOT"]] if env.get("ONEAPI_ROOT") else _HOMES
    scripts = [script for home in homes if (script := Path(home).expanduser() / "setvars.sh").is_file()]
    if env.get("SETVARS_COMPLETED") or not scripts:
        return dict(env)
    # The script reads the shell's arguments as its own, so they are cleared first. It refuses to run if it is $0.
    shell = 's=$1 p=$2 c=$3; set --; source "$s" >/dev/null && "$p" -I -c "$c"'
    arguments = ["bash", str(scripts[0]), sys.executable, _PRINT_ENVIRONMENT]
    done = process.run(["bash", "-c", shell, *arguments], env=env, timeout=120)
    return dict(json.loads(done.last_line)) if done.ok and done.last_line.startswith("{") else dict(env)
