import json
import signal
import subprocess
import sys
import tarfile
import threading

import pytest
import yaml

from harness import HarnessError
from harness.release.cells import cells_of, read_matrix
from harness.system import locks
from harness.system.progress import SILENT
from tests.support.command import COMMAND, TAR_FILTER


def cells(tmp_path, text):
    (tmp_path / "m.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cells_of(read_matrix(str(tmp_path / "m.yaml")), {})


def test_the_shipped_matrix_has_six_backends_at_two_pins(harness):
    listed = harness("matrix", "--list", "--json", code=0).json["cells"]
    backends = ("cpu", "metal", "cuda", "vulkan", "hip", "sycl")
    assert [cell["id"] for cell in listed] == [f"{name}@{pin}" for name in backends for pin in ("default", "v0.7.0")]
    assert "did you mean" in harness("matrix", "--only", "cuda@defualt", code=2).stderr
    assert "selection is empty" in harness("matrix", "--failed", code=2).stderr


MATRIX = """\
recipes: [cpu, CUDA]
pins: [default, v0.7.0]
models: [canary, models/a.gguf]
exclude: [{recipe: cpu, pin: v0.*}, {recipe: cuda, model: a}]
include: [{recipe: cuda, pin: default, model: canary, name: h100, labels: big, set: [expect.device=H100]}]
rules: [{recipe: cuda, required: no, labels: [gpu], set: [run.tokens=8]}]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_crossing_excluding_including_and_rules(tmp_path, encoding):
    found = cells(tmp_path, MATRIX.replace("\n", "\r\n").encode(encoding))
    assert [(cell.id, cell.traits.required, cell.traits.labels) for cell in found] == [
        ("cpu@default+canary", True, ()),
        ("cpu@default+a", True, ()),
        ("cuda@default+canary", False, ("gpu",)),
        ("cuda@v0.7.0+canary", False, ("gpu",)),
        ("cuda@default+canary+h100", False, ("big",)),
    ]
    assert found[1].recipe.model.path == str(tmp_path / "models/a.gguf")
    assert (found[4].recipe.expect.device, found[4].recipe.run.tokens) == ("H100", 8)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("recipe: [cpu]", "did you mean 'recipes'"),
        ("recipes: [cpuu]", "did you mean 'cpu'"),
        ("recipes: cpu\nmax_age_days: 2000000000", "max_age_days"),
        ("recipes:\n\t- cpu", "not valid YAML"),
        ("recipes: []", "needs 1 to 256 cells"),
        ("recipes: [cpu, cpu]", "two cells have the id"),
        ("recipes: cpu\nrules: [{recipe: cuda}]", "rules.0 matches no cell"),
        ("recipes: cpu\nrules: [{requird: no}]", "did you mean 'required'"),
        ("recipes: cpu\nrules: [{labels: '${{ secrets.X }}'}]", "not a plain label"),
        ("recipes: cpu\nwaivers: [{cell: cpu, reason: later}]", "until: is required"),
        ("recipes: cpu\nwaivers: [{cell: cpu, reason: ' ', until: 2030-01-01}]", "is no reason"),
    ],
)
def test_mistakes(tmp_path, text, said):
    with pytest.raises(HarnessError, match=said):
        cells(tmp_path, text)


def test_a_night_follows_one_commit_shares_builds_and_goes_on_after_a_stop(harness, project, tmp_path):
    first = project.head
    rules = "[{recipe: cpu, name: broken, set: [build.options.NO_SUCH=1]}, {recipe: cpu, name: twin}]"
    (tmp_path / "m.yaml").write_text(f"recipes: cpu\nbranches: master\nsource: upstream\ninclude: {rules}")
    command = [*COMMAND, "matrix", "m.yaml", "--build-only"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as night:
        next(line for line in night.stderr if "Cell 2 of 3" in line)
        night.send_signal(signal.SIGTERM)
        night.stderr.read()
    project.commit({"README": "the branch moves on"})
    results = harness("matrix", "m.yaml", "--build-only", "--json", code=1).json["cells"]
    assert [(cell["status"], cell["commit"]) for cell in results] == [
        ("built", first),
        ("fail", first),
        ("built", first),
    ]
    records = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("logs/*/record.json"))]
    assert sorted(record["build"]["reused"] for record in records if record["build"]) == [False, True]
    again = harness("matrix", "m.yaml", "--failed", "--list", "--json", code=0).json["cells"]
    assert [(cell["id"], cell["commit"]) for cell in again] == [("cpu@master+broken", project.head)]


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac can run it")
def test_what_the_host_cannot_run_is_not_passed(harness):
    (cell,) = harness("matrix", "--only", "metal@default", "--json", code=3).json["cells"]
    assert (cell["status"], "only on macOS" in cell["reason"]) == ("not run", True)


def test_a_named_cell_runs_only_on_the_host_that_claims_it(harness, project, tmp_path):
    (tmp_path / "m.yaml").write_text(f"pins: {project.head}\nsource: upstream\ninclude: [{{recipe: cpu, name: box}}]")
    (cell,) = harness("matrix", "m.yaml", "--only", "cpu", "--json", code=3).json["cells"]
    assert (cell["record"], "--only box" in cell["reason"]) == (None, True)
    assert harness("matrix", "m.yaml", "--only", "box", "--json").json["cells"][0]["record"]


@pytest.mark.parametrize(("pin", "tokens"), [("v0.7.0", 8), ("2025-08", 16)])
def test_one_pin_in_place_of_all_keeps_the_cell_that_was_meant_for_it(tmp_path, pin, tokens):
    path = tmp_path / "m.yaml"
    path.write_text("recipes: cpu\npins: default\ninclude: [{recipe: cpu, pin: v0.7.0, set: [run.tokens=8]}]")
    assert [cell.recipe.run.tokens for cell in cells_of(read_matrix(str(path), pin), {})] == [tokens]


@pytest.mark.parametrize(("first", "second", "waits"), [("0", "1", False), ("0,1", "1", True), ("", "1", True)])
def test_one_gpu_serves_one_cell(first, second, waits):
    def other():
        with locks.gpu_turn({"CUDA_VISIBLE_DEVICES": second}, SILENT):
            pass

    thread = threading.Thread(target=other)
    with locks.gpu_turn({"CUDA_VISIBLE_DEVICES": first}, SILENT):
        thread.start()
        thread.join(0.3)
        assert thread.is_alive() == waits
    thread.join()


def test_hosted_runners_only_build_for_a_gpu(harness, tmp_path):
    (tmp_path / "m.yaml").write_text("recipes: [cpu, cuda, hip]\npins: default\nrules: [{recipe: hip, labels: amd}]")
    jobs = harness("matrix", "m.yaml", "--emit", "github", code=0).json["include"]
    titles = ["cpu@default", "cuda@default (build only)", "hip@default"]
    assert [(job["title"], job["runner"]) for job in jobs] == list(
        zip(titles, [["ubuntu-latest"]] * 2 + [["amd"]], strict=True)
    )
    pipeline = yaml.safe_load(harness("matrix", "m.yaml", "--emit", "gitlab", code=0).stdout)
    assert ["--build-only" in pipeline[title]["script"][0] for title in titles] == [False, True, False]


def test_a_pack_keeps_its_source_and_is_held_to_its_hashes(harness, project, tmp_path):
    built = harness("build", "cpu", *project.flags, "--export", "pack.tar.gz", "--json", code=0).json
    elsewhere = {"LLAMA_HARNESS_CACHE": str(tmp_path / "other")}

    def take(pack, *flags, code):
        return harness("build", "cpu", *flags, "--bin-dir", pack, "--json", env=elsewhere, code=code)

    taken = take("pack.tar.gz", "--pin", project.head, code=0).json
    assert (taken["source"], taken["build"]["pack"]) == (built["source"], built["id"])
    assert "built with commit" in take("pack.tar.gz", code=1).failure["summary"]
    with tarfile.open(tmp_path / "pack.tar.gz") as archive:
        archive.extractall(tmp_path / "open", **TAR_FILTER)
    with next(tmp_path.glob("open/bin/libllama.*")).open("ab") as library:
        library.write(b"x")
    assert "libllama" in take("open", "--pin", project.head, code=1).failure["summary"]


@pytest.mark.parametrize(
    "text",
    [
        "include: [{recipe: cpu, pin: default}, {recipe: cpu, pin: v0.7.0, required: false}]",
        "include: [{recipe: cpu, pin: v0.7.0, required: false}, {recipe: cpu, pin: default}]",
        "recipes: cpu\npins: [default, v0.7.0]\nrules: [{required: false}, {pin: default, required: true}]",
    ],
)
@pytest.mark.parametrize("pin", ["v0.7.0", "a" * 40])
def test_cells_that_come_to_share_an_id_stay_required(tmp_path, text, pin):
    (tmp_path / "m.yaml").write_text(text)
    assert [cell.traits.required for cell in cells_of(read_matrix(str(tmp_path / "m.yaml"), pin), {})] == [True]


@pytest.mark.parametrize(("count", "more"), [(7, ""), (300, "exclude: [{recipe: '*'}]\ninclude: [{recipe: cpu}]")])
def test_an_oversized_matrix_is_refused_before_anything_is_looked_up(tmp_path, count, more):
    names = ", ".join(f"n{number}" for number in range(count))
    (tmp_path / "m.yaml").write_text(f"recipes: [{names}]\nbranches: [{names}]\nmodels: [{names}]\n{more}")
    with pytest.raises(HarnessError, match="needs 1 to 256 cells"):
        read_matrix(str(tmp_path / "m.yaml"))
