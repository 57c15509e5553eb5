"""The `host` part of a record."""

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
