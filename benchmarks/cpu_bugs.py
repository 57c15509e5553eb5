"""Which bugs in the CPU backend a plain `verify cpu` catches, and how often it fails healthy CPU builds."""

import itertools
import subprocess
from pathlib import Path

from benchmarks.common import all_of, harness, source_tree
from harness import load_recipe
from harness.features.arithmetic.checks.plan import Batch, Chunk
from harness.features.arithmetic.distances import row_errors
from harness.features.arithmetic.probe import Request
from harness.features.arithmetic.sides import fixed_text
from tests.support import broken_cpu
from tests.support.preloaded import run_with_probe

# A run with no bug gives exactly the same logits again.
SMALLEST_ERROR = 1e-6
HEALTHY = [
    [f"--set=run.threads={threads}", *more]
    for threads in (1, 2, 3, 4, 5)
    for more in ([], ["--set=run.env.GGML_CPU_DISABLE_FUSION=1"], ["--set=run.cache_type_k=q5_1"])
]


class RealModel:
    """SmolLM2. Only ffn_down has rows that fit every type's blocks, so a type goes there alone."""

    def __init__(self, bin_dir, folder):
        settings = load_recipe("smollm2").model
        self.original = harness(folder, "model", f"hf:{settings.hf}@{settings.revision}")["path"]
        self.bin_dir, self.folder, self.healthy = bin_dir, folder, {}

    def error(self, bug, bin_dir, env):
        """The NMSE of the worst token, against the same build without the bug."""
        work = (bug.shown_by, 2100 if "2048" in bug.name else 600 if "merge" in bug.name else 67)
        if work not in self.healthy:
            self.healthy[work] = self._logits(*work, self.bin_dir, {})
        broken = self._logits(*work, bin_dir, env)
        return float("nan") if broken is None else row_errors(self.healthy[work], broken).max()

    def _logits(self, shown_by, prompt, bin_dir, env):
        kind, *flags = shown_by.replace("attention", "Q8_0").split()
        if not (path := self.folder / f"{kind}.gguf").exists():
            argv = [self.bin_dir / "llama-quantize", "--tensor-type", f"ffn_down={kind}", self.original, path, "q8_0"]
            subprocess.run(argv, check=True, capture_output=True)
        ends = [0, prompt, prompt + 1, prompt + 2]
        request = Request(fixed_text(), [Batch("", (Chunk(0, *each),)) for each in itertools.pairwise(ends)], 16)
        argv = [bin_dir / "llama-cli", "-m", path, "-c", 1024 if prompt < 1024 else 2304, "-b", 2304, "-p", "Hi"]
        (self.folder / "done").unlink(missing_ok=True)
        _, computed = run_with_probe([*argv, "--no-warmup", "--fit", "off", *flags], self.folder, request, env=env)
        return computed and computed.logits


def bugs(folder, names=broken_cpu.BUGS):
    settings = [*broken_cpu.build_settings(source_tree(), folder), "build.targets=[llama-cli, llama-quantize]"]
    control = harness(folder, "verify", "cpu", *(f"--set={each}" for each in settings))
    yield all_of("the build with no bug turned on passes", {"control": control["verdict"] == "pass"})
    model, rows = RealModel(bin_dir := Path(control["build"]["bin_dir"]), folder), []
    print("| Bug | Error of SmolLM2's logits | Caught by | Failure |\n|---|---|---|---|")
    for bug in map(broken_cpu.BUGS.get, names):
        binaries, env = broken_cpu.planted(bug, bin_dir, folder)
        flags = (f"--set=run.env.{name}={value}" for name, value in env.items())
        record, error = harness(folder, "verify", "cpu", "--bin-dir", binaries, *flags), model.error(bug, binaries, env)
        check = next((each["name"] for each in record["checks"] if each["status"] in ("fail", "contradicted")), "")
        summary = record["failure"]["summary"] if record["failure"] else ""
        print(f"| `{bug.name}` | {error:.2g} | {check} | {summary:.200} |", flush=True)
        rows.append((bug, error, check, summary))
    moving = {bug.name: bool(check) for bug, error, check, _ in rows if not error < SMALLEST_ERROR}
    yield all_of("bugs that move SmolLM2's logits, and that verify catches", moving)
    named = {bug.name: bug.part in summary for bug, _, check, summary in rows if check == "arithmetic"}
    yield all_of("failures of the check `arithmetic` that name the bug's part", named)


def healthy(folder):
    """conda-forge's b9222 computes large batches with its BLAS."""
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder / "b9222", "--channel", "conda-forge"]
    subprocess.run([*create, "llama.cpp=9222=cpu*"], check=True)
    builds = {
        "native": (["cpu"], HEALTHY),
        "AVX2": (["cpu", "--set=build.options.GGML_NATIVE=OFF"], HEALTHY),
        "b9222": (["cpu", "--bin-dir", folder / "b9222/bin"], HEALTHY),
        "portable": (["portable"], [[]]),
    }
    for name, (args, runs) in builds.items():
        records = [harness(folder, "verify", *args, *flags) for flags in runs]
        yield all_of(f"healthy runs of {name} that pass", {each["id"]: each["verdict"] == "pass" for each in records})
