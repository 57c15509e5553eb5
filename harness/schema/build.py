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


class Source(Frozen):
    commit: str
    tag: str | None
    """The pin's tag, if the place that the commit was fetched from had it on that commit."""
    origin: str
    """The place that the commit was fetched from."""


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
