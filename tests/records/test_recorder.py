"""What a run leaves behind when it is stopped."""

import subprocess
import sys

import pytest

from harness import verify
from harness.errors import Exit
from harness.records import store
from harness.verdicts import recorder

STOPPED_AS_THE_FOLDER_APPEARS = """
import signal
from harness.cli.main import main
from harness.records import store

def new_folder(*args, create=store.new_folder):
    folder = create(*args)
    signal.raise_signal(signal.SIGTERM)
    return folder

store.new_folder = new_folder
main()
"""


def test_an_interrupt_while_the_inputs_are_hashed_leaves_no_folder(stand_ins, tmp_path, monkeypatch):
    def interrupt(recipe):
        raise KeyboardInterrupt

    monkeypatch.setattr(recorder, "fingerprint_of", interrupt)
    with pytest.raises(KeyboardInterrupt):
        verify("cpu", bin_dir=stand_ins.bin_dir, logs=tmp_path / "logs")
    assert not list(tmp_path.glob("logs/*"))


def test_a_signal_leaves_no_folder_without_a_record(project, tmp_path):
    """Such a folder would cast doubt on every cell of its recipe, and `matrix --failed` would run them all."""
    argv = [sys.executable, "-c", STOPPED_AS_THE_FOLDER_APPEARS, "build", "cpu", *map(str, project.flags)]
    assert subprocess.run(argv, check=False).returncode == Exit.INTERRUPTED
    found = store.gather([tmp_path / "logs"])
    assert ([each.record.verdict for each in found.records], found.damaged) == (["inconclusive"], [])
