"""`self-test` on stand-ins, which do not react to most planted faults."""

import json
import shutil
import tarfile

import pytest

from harness.records import store
from harness.records.for_sharing import _name_hider
from harness.records.store import gather
from harness.verdicts.audit import audit
from tests.support.command import TAR_FILTER


def self_test(harness, stand_ins, recipe, code, **env):
    return harness("self-test", recipe, "--bin-dir", stand_ins.bin_dir, "--json", env=env, code=code).json


def results(found):
    return {each["name"]: each["result"] for each in found["trials"]}


def test_a_control_that_passes_fails_the_self_test_and_no_record_counts(harness, stand_ins):
    found = self_test(harness, stand_ins, "vulkan-software", 1)
    expected = {"recipe": "as expected", "dev-none": "as expected", "one-layer": "wrong", "damaged-canary": "wrong"}
    assert expected.items() <= results(found).items()
    assert harness("report", code=0).stdout.endswith(" 0 records.\n")
    assert harness("gate", "--json", code=1).json["summary"] == "there are no records"


def test_controls_wait_for_a_pass_or_do_not_apply(harness, stand_ins):
    found = results(self_test(harness, stand_ins, "cpu", 1, STAND_IN_REPLY="WRONG"))
    assert (found["recipe"], found["dev-none"], found["damaged-canary"]) == ("wrong", "does not apply", "not run")


def test_the_archive_has_no_secret_or_user_and_can_be_audited(harness, stand_ins, tmp_path):
    home = tmp_path / "people/ada.l"
    shutil.copytree(stand_ins.bin_dir, home / "bin")
    env = {"HOME": str(home), "USER": "ada.l", "HF_TOKEN": "hf_planted_value_123"}
    settings = ["--set=run.env.NOTE=/home/grace/x", "--set=run.env.MY_TOKEN=hf_planted_value_123"]
    found = harness("self-test", "--bin-dir", home / "bin", *settings, "--json", env=env).json
    with tarfile.open(tmp_path / found["archive"]) as archive:
        archive.extractall("shared", **TAR_FILTER)
    text = "".join(path.read_text() for path in tmp_path.glob("shared/**/*") if path.is_file())
    assert [word for word in ("ada.l", "grace", "planted_value") if word in text] == []
    for trial in json.loads((tmp_path / "shared/self-test.json").read_text())["trials"]:
        if trial["record"]:
            harness("audit", tmp_path / "shared" / trial["record"], code=0)


@pytest.mark.parametrize("user", ["test", "cpu", "run", "llama"])
def test_a_user_name_that_is_an_ordinary_word_leaves_the_archive_sound(harness, stand_ins, tmp_path, user):
    found = harness("self-test", "cpu", "--bin-dir", stand_ins.bin_dir, "--json", env={"USER": user}).json
    with tarfile.open(tmp_path / found["archive"]) as archive:
        archive.extractall(tmp_path / "copy", **TAR_FILTER)
    assert audit(store.read(tmp_path / "copy" / found["trials"][0]["record"])).result == "sound"
    assert gather([tmp_path / "copy"]).records == []


def test_a_home_folder_with_a_space_is_hidden_whole(monkeypatch):
    monkeypatch.setenv("HOME", "/mnt/c/Users/Jo Smith")  # the tests' own is named `home`
    assert _name_hider()(b'-m "/mnt/c/Users/Jo Smith/m.gguf"') == b'-m "/mnt/c/home/user/m.gguf"'


@pytest.mark.parametrize("text", ["/scratch/{}", "A=/tmp/{}-cache B", "'/a:/b/{}'", "in /data/{}.", "ssh://{}@a.test"])
def test_a_name_at_the_end_of_a_path_is_hidden(monkeypatch, text):
    monkeypatch.setenv("USER", "ada.l")
    assert _name_hider()(text.format("ada.l").encode()) == text.format("user").encode()


@pytest.mark.parametrize(
    ("user", "path"), [("cpu", b"/a/libggml-cpu.so.0"), ("server", b"/a/llama-server"), ("nvidia", b"/dev/nvidia0")]
)
def test_the_names_of_files_that_checks_read_stay(monkeypatch, user, path):
    monkeypatch.setenv("USER", user)
    assert _name_hider()(path) == path
