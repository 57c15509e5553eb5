"""Run the benchmarks that are named, or all. It exits 1 if a target is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    building,
    cpu_bugs,
    driver_bugs,
    explain,
    gating,
    kills,
    measuring,
    overhead,
    reporting,
    soak,
    upgrading,
    watching,
)

ROWS = {
    "build": building.build,
    "verify": overhead.verify,
    "help": overhead.usage,
    "vocabulary": overhead.vocabulary,
    "hash": overhead.hashing,
    "watch": watching.watch,
    "explain": explain.explain,
    "tune": measuring.tune,
    "compare": measuring.compare,
    "upgrade": upgrading.upgrade,
    "upgrade-same": upgrading.same,
    "report": reporting.html,
    "gate": gating.gate,
    "kills": kills.kills,
    "bugs": driver_bugs.bugs,
    "cpu-bugs": cpu_bugs.bugs,
    "cpu-healthy": cpu_bugs.healthy,
    "soak": soak.faults,
    "soak-healthy": soak.healthy,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ROWS))
    names = parser.parse_args().names or ROWS
    if unknown := set(names) - set(ROWS):
        parser.error(f"no benchmark is named {unknown.pop()}; choose from {', '.join(ROWS)}")
    held = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            held += ROWS[name](Path(folder))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
