"""The `host`, `source`, `build` and `artifact` parts of a record: which binaries ran, and on what."""

import hashlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

from harness.backends import BackendName
from harness.schema.base import Frozen


class Gpu(Frozen):
    vendor: str
    name: str
    driver: str
    architecture: str | None = None
    """NVIDIA's compute capability (`9.0`) or AMD's target (`gfx1100`)."""
    memory_bytes: int | None = None


class Host(Frozen):
    os: str
    kernel: str
    machine: str
    cpu: str
    cpu_features: tuple[str, ...] = ()
    """The CPU's extensions, by llama.cpp's names. Empty except on Linux for x86-64 and arm64."""
    physical_cores: int | None
    usable_cores: int
    """Logical cores within the affinity mask and the container's quota."""
    memory_bytes: int
    gpus: tuple[Gpu, ...]

    @property
    def drivers(self) -> list[str]:
        return sorted({gpu.driver for gpu in self.gpus})


class Compiler(Frozen):
    id: str | None
    version: str | None
    path: str | None

    @property
    def label(self) -> str | None:
        """None for an assembler, which CMake does not identify."""
        return self.id and f"{self.id} {self.version or ''}".strip()


CLI, RESULTS, BACKEND_OPS, ARCHITECTURES = "llama-cli", "llama-results", "test-backend-ops", "test-llama-archs"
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


# The parts of glibc, and the compiler's runtime. The limits on versions cover these.
_RUNTIMES = (
    *(f"lib{name}.so.*" for name in ("c", "m", "mvec", "dl", "rt", "util", "pthread", "resolv", "gcc_s", "stdc++")),
    *("ld-linux*", "ld64.so.*"),
)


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

    @property
    def beyond_the_runtimes(self) -> list[str]:
        return [name for name in self.libraries if not any(fnmatchcase(name, each) for each in _RUNTIMES)]

    def describe(self) -> str:
        versions = (f"{name} {each}" for name, each in (("glibc", self.glibc), ("GLIBCXX", self.glibcxx)) if each)
        return ", ".join([self.machine, *versions, *self.beyond_the_runtimes])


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


def as_numbers(version: str) -> tuple[int, ...]:
    numbers = tuple(map(int, version.split(".")))
    return numbers + (0,) * (4 - len(numbers))


class Declared(Frozen):
    """What the binaries say of themselves. Nothing checks it."""

    version: str | None = None
    commit: str | None = None
    compiler: str | None = None


class Image(Frozen):
    name: str
    id: str
    """The SHA-256 of its configuration, which names every layer by its hash."""
    workdir: str | None = None
    digests: tuple[str, ...] = ()
    """The digests by which registries know it, as NAME@sha256:..."""
    env: dict[str, str] = {}
    """Its own variables that steer llama.cpp, the drivers or the loader."""


class Artifact(Frozen):
    kind: Literal["folder", "archive", "image", "wheel", "python"]
    name: str
    sha256: str
    """Of the file. For an image, its id. For several files, of the lines that sha256sum prints for them."""
    parts: dict[str, str] = {}
    """For several archives, the hash of each. `sha256` is then of these hashes, sorted, with one on each line."""
    image: Image | None = None
    """The image that the programs ran in."""
    declared: Declared = Declared()

    @property
    def label(self) -> str:
        return f"{self.name} ({self.sha256[:12]})"

    @property
    def cache_name(self) -> str:
        """The folder that it is unpacked into."""
        return f"pack-{self.sha256[:12]}"


def hash_of_parts(hashes: Iterable[str]) -> str:
    """Return one hash for several archives, whatever their names and their order. One archive keeps its own."""
    lines = "".join(f"{each}\n" for each in sorted(set(hashes)))
    return lines[:-1] if lines.count("\n") == 1 else hashlib.sha256(lines.encode()).hexdigest()
