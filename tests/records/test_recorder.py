"""What a run leaves behind when it is stopped."""

import pytest

from harness import verify
from harness.verdicts import recorder


def test_an_interrupt_while_the_inputs_are_hashed_leaves_no_folder(stand_ins, tmp_path, monkeypatch):
    def interrupt(recipe):
        raise KeyboardInterrupt

    monkeypatch.setattr(recorder, "fingerprint_of", interrupt)
    with pytest.raises(KeyboardInterrupt):
        verify("cpu", bin_dir=stand_ins.bin_dir, logs=tmp_path / "logs")
    assert not list(tmp_path.glob("logs/*"))
