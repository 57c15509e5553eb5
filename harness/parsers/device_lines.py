"""Reads the lines in which llama.cpp and its backends describe devices."""

import re

from harness.parsers.lines import Formats, Line, Match
from harness.parsers.log_facts import Described, Target

NO_GPU = re.compile(
    "no usable GPU found|no compatible GPUs were|not compiled with GPU offload|compiled without support for GPU offload"
)

FORMATS, EXTRAS = Formats(), Formats()
_on = FORMATS.on
_MOST = 100


class DeviceReader:
    """Collects the latest description of each device, by name."""

    def __init__(self) -> None:
        self.devices: dict[str, Described] = {}
        self.cuda_prefix = "CUDA"
        """The name of the backend that logs in CUDA's formats."""

    @_on("using device", r"llama_\w+: using device (\S+) \((.*?)\)(?: \((?:unknown id|[\w:.-]+)\))? - \d+ MiB free")
    def used_device(self, match: Match, line: Line) -> None:
        self._describe(match[1], self._again(match, line)._replace(is_used=True))

    @_on(": - device ", r"llama_\w+: - device (?P<number>\d+): (?P<name>\S+)(?: \((?P<description>.*)\))?$")
    def member(self, match: Match, line: Line) -> None:
        if match["number"] == "0":
            self.devices.update({name: each._replace(is_member=False) for name, each in self.devices.items()})
        known = self.devices.get(match["name"], Described("", line))
        described = known._replace(description=match["description"], line=line) if match["description"] else known
        self._describe(match["name"], described._replace(is_used=True, is_member=True))

    @_on("MiB free", r"(?:cmn +\w+:)? +- (\w+) *: (.*) \(\d+ MiB, \d+ MiB free\)")
    def listed_device(self, match: Match, line: Line) -> None:
        self._describe(match[1], self._again(match, line))

    @_on(" devices", r"ggml_(?:cuda_init|init_cublas): found \d+ (CUDA|ROCm|MUSA) devices")
    @_on("GPU acceleration", r"\w+: using (CUDA|ROCm|OpenCL) for GPU acceleration")
    def api(self, match: Match, line: Line) -> None:
        self.cuda_prefix = match[1]

    @_on("Device ", r"(?<!\S)Device (\d{1,3}): (.+?)(?:, (?:compute capability|gfx).*)?$")
    def cuda_device(self, match: Match, line: Line) -> None:
        self._describe(f"{self.cuda_prefix}{match[1]}", Described(match[2], line))

    @_on(r"\| uma", r"(?:ggml_vulkan: (?:(\d{1,3}) =|Using)|Vulkan(\d{1,3}):) (.+?) \| uma")
    def vulkan_device(self, match: Match, line: Line) -> None:
        self._describe(f"Vulkan{match[1] or match[2] or 0}", Described(match[3], line))

    @_on("type is CPU", r"ggml_vulkan: Warning: Device type is CPU")
    def vulkan_cpu(self, match: Match, line: Line) -> None:
        listed = [(each.line.number, name) for name, each in self.devices.items() if "| uma" in each.line.text]
        for _, name in sorted(listed)[-1:]:
            self.devices[name] = self.devices[name]._replace(is_cpu=True)

    @_on(r"\]\|", r"\| *(\d{1,3})\| *\[[\w ]+:(cpu|gpu|acc):\d+\]\| *([^|]+?) *\|")
    def sycl_device(self, match: Match, line: Line) -> None:
        self._describe(f"SYCL{match[1]}", Described(match[3], line, match[2] != "gpu"))

    @_on("default device", r"ggml_metal_init: picking default device: (.+)")
    def metal_device(self, match: Match, line: Line) -> None:
        self._describe("Metal", Described(match[1], line))

    def _again(self, match: Match, line: Line) -> Described:
        return Described(match[2], line, match[1] in self.devices and self.devices[match[1]].is_cpu)

    def _describe(self, name: str, described: Described) -> None:
        if len(self.devices) < 1000:
            self.devices[name] = described


class ExtraReader:
    """Collects the devices of a projector and of LoRA adapters, which are loaded beside the model."""

    def __init__(self) -> None:
        self.projector: list[Target] = []
        """The backend of each of its encoders, and the CPU if that backend lacks an operation."""
        self.adapters: dict[str, list[Target]] = {}
        """The buffers of each adapter, by its path."""

    @EXTRAS.on("using \\S+ backend", r"(?:clip_\w+: CLIP|(?:mtmd_\w+|init_backends?)(?:::\w+)?:) using (\S+) backend")
    def projector_backend(self, match: Match, line: Line) -> None:
        self.projector = [*self.projector[-_MOST:], Target(match[1], line)]

    @EXTRAS.on("uses unsupported operators", r"\w+: WARNING: the (?:mmproj|CLIP) graph uses unsupported operators")
    @EXTRAS.on(
        "current backend; falling", r"\w+: flash attention is not supported by the current backend; falling back"
    )
    def projector_fallback(self, match: Match, line: Line) -> None:
        if self.projector:
            self.projector = [*self.projector[-_MOST:], Target("CPU", line)]

    @EXTRAS.on("loading lora", r"\w+: loading lora adapter from '(.*)' \.\.\.")
    def adapter(self, match: Match, line: Line) -> None:
        if len(self.adapters) < _MOST:
            self.adapters.pop(match[1], None)
            self.adapters[match[1]] = []

    @EXTRAS.on("LoRA buffer", r"\w+: +(\S+) LoRA buffer size")
    def adapter_buffer(self, match: Match, line: Line) -> None:
        for buffers in list(self.adapters.values())[-1:]:
            buffers[_MOST:] = [Target(match[1], line)]
