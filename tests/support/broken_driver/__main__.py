"""Build a broken driver, and print the value for `--set` that plants it."""

import argparse
from pathlib import Path

from tests.support.broken_driver import BUGS, planted

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=BUGS, metavar="NAME", help=", ".join(BUGS))
parser.add_argument("folder", type=Path, help="where to put the library")
given = parser.parse_args()
given.folder.mkdir(parents=True, exist_ok=True)
print(planted(given.name, given.folder))
