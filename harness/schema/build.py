"""The `source` and `build` parts of a record."""

from harness.backends import BackendName
from harness.schema.base import Frozen


class Compiler(Frozen):
    id: str | None
    version: str | None
    path: str | None


CLI, RESULTS, BACKEND_OPS = "llama-cli", "llama-results", "test-backend-ops"
SERVER, QUANTIZE, TOKENIZE = "llama-server", "llama-quantize", "llama-tokenize"
BENCH, PERPLEXITY = "llama-bench", "llama-perplexity"
COMPLETION, IMATRIX = "llama-completion", "llama-imatrix"
BINDING = "llama-cpp-python"
APP = "llama"
SUBCOMMANDS = {
    **{name: name.removeprefix("llama-") for name in (CLI, BENCH, COMPLETION, QUANTIZE, PERPLEXITY)},
    SERVER: "serve",
}
"""The programs that the single program `llama` holds, each with the word that starts it."""


class Patch(Frozen):
    name: str
    sha256: str


class Source(Frozen):
    commit: str
    tag: str | None
    """The pin's tag, if the place that the commit was fetched from had it on that commit."""
    origin: str
    """The place that the commit was fetched from."""
    patches: tuple[Patch, ...] = ()
    """What was applied to the commit before it was built."""


class HostNeeds(Frozen):
    """What the binaries need from the host that runs them, by their ELF headers."""

    machine: str
    libraries: tuple[str, ...]
    """The shared libraries that they do not bring along."""
    glibc: str | None
    glibcxx: str | None
    """The oldest libstdc++ that will do, by its GLIBCXX version."""


class Build(Frozen):
    backend: BackendName
    options: dict[str, str]
    """As CMake reports them. Empty for binaries built elsewhere."""
    compilers: dict[str, Compiler]
    files: dict[str, str]
    """The SHA-256 of each executable and library."""
    reused: bool
    """Whether nothing was compiled for this run."""
    bin_dir: str
    pack: str | None = None
    """The id of the build's own record, where the binaries came in a pack."""
    architectures: tuple[str, ...] | None = None
    """The GPU code in a CUDA build, as cuobjdump lists it: sm_90 is machine code, compute_90 is PTX."""
    needs: HostNeeds | None = None
    """Null for an image, and for binaries that are not ELF files."""
    cpu_features: dict[str, tuple[str, ...]] = {}
    """For each variant of the CPU backend, the extensions that the compiler was allowed to use. Empty if unknown."""
    corrections: tuple[str, ...] = ()
    """What the harness did about each defect that a probe found in the compiler."""
