"""Why a build failed: the first real error among its warnings, and the cause where that is known."""

import re
from itertools import zip_longest

from harness.parsers.failure_rule import Finding, Rule, build_environment, findings
from harness.parsers.lines import Line, Log, Sieve, any_of, scan, valid_text
from harness.schema.results import Failure, Reason

_ERROR = re.compile(
    r"CMake Error|(?:\S+\.\w{1,4}|\{standard input\}|<inline asm>)(?::\d+){1,2}: "
    r"(?:[Ff]atal |internal compiler )?[Ee]rror: .*"
    r"|\S+\(\d+(?:,\d+)?\): (?:catastrophic |fatal )?error\b.*"
    r"|\b(?:cc1(?:plus)?|collect2|[cg]\+\+|g?cc|clang(?:\+\+)?|icp?x|ld|lld)(?:-\d+)?(?:\.\w+)?: "
    r"(?:fatal |internal compiler )?error: .*"
    r"|(?:nvcc|ptxas|nvlink) (?:fatal|error) .*|undefined reference to .*|error (?:LNK|MSB)\d+: .*"
    r"|Makefile:\d+: \*\*\* .*|\b(?:nvcc|hipcc|glslc|cmake): (?:No such file or directory|(?:[Cc]ommand )?not found)"
    r"|#error\b.*|\bld: (?:cannot find|symbol\(s\) not found|library not found).*"
)
_STOPPED = re.compile(
    r"ninja: (?:build stopped|error)|make(?:\[\d+\])?: \*\*\*|Configuring incomplete"
    r"|\bFAILED: (?:\[code=\d+\] )?(?:bin[/\\]|\S*(?:CMakeFiles|ggml|\.o(?:bj)?\b))"  # Ninja names the target
    r"|Failed (?:building wheel|to build \W?(?:llama|installable))"
)
_INTERRUPTED = re.compile(r"\] (?:Interrupt|Terminated|Error 130|Error 143)\b")
_BUILDING = (
    r"(?:Building|Linking) (?:C|CXX|CUDA|HIP) |Build files have been written|compiler identification is",
    r"ninja: no work to do|Built target |Building wheel",
    r"[\d)]: warning(?::| #\d| C\d)",
)
CHATTER = re.compile(r": (?<=[\d)]: )(?:warning|note|remark)\b")
"""A compiler's remark on a place in the source. It may name anything that the source holds."""


_NO_PACKAGE = build_environment(
    r"Could NOT find (\w+(?: \(missing: [^)]*\))?)"
    r"|Could not find a package configuration file provided by \"?([\w-]*)",
    "CMake did not find {}",
    "Install its development package, or tell CMake where it is.",
    unless="-- Could",  # an optional package
)
_NO_TARGET = build_environment(
    r"(?m:    (\w+::[\w:-]+)(?:\r?$|\\[rn]))",
    "the build links to {}, which CMake did not find",
    "Install that library's development package. CUDA::cuda_driver is libcuda.so, whose stub is in cuda-driver-dev.",
)
_CAUSES = (
    build_environment(
        r"Killed signal terminated program|unable to execute command: Killed|died due to signal 9"
        r"|cc1plus: out of memory|internal compiler error: Killed",
        "the compiler was killed, most likely for lack of memory",
        "Build with fewer jobs (build.jobs, or -j). The model has nothing to do with it.",
        reason=Reason.KILLED,
    ),
    build_environment(
        r"No space left on device",
        "the disk is full",
        "Free some space: `llama-harness clean` lists the builds.",
        reason=Reason.DISK_FULL,
    ),
    build_environment(
        r"Could not find .?nvcc|CUDA Toolkit not found|No CMAKE_CUDA_COMPILER could be found"
        r"|Failed to find nvcc|nvcc: (?:No such file|(?:[Cc]ommand )?not found)",
        "the CUDA toolkit (nvcc) was not found",
        "Install the toolkit, and put nvcc on the PATH or set CUDAToolkit_ROOT.",
    ),
    build_environment(
        r"unsupported (?:GNU|clang) version|/c\+\+/[\d.]+/\S+\(\d+\): error",
        "the host compiler is too new for this nvcc",
        "Install the newest compiler that the message allows, such as g++-13, and name it in CMAKE_CUDA_HOST_COMPILER. "
        "Or install a newer toolkit.",
    ),
    build_environment(
        r"Unsupported gpu architecture '?(compute_(?:8[69]|9\d|1\d\d)\w*)",
        "the CUDA toolkit is too old for the architecture {}",
        "Install a newer toolkit: 11.8 for compute_89 and 90, 12.8 for compute_100 and 120 (RTX 50), 12.9 for later "
        "ones. Check with `nvcc --version` that the build finds that one.",
    ),
    build_environment(
        r"Unsupported gpu architecture '?(compute_[2-7]\d)",
        "the CUDA toolkit has dropped the architecture {}",
        "Use CUDA 12 for compute_50 to 72, and CUDA 11 for older cards. Or leave it out of CMAKE_CUDA_ARCHITECTURES.",
    ),
    build_environment(
        r"exception specification is incompatible with that of previous function .(?:cospi|sinpi|rsqrt)",
        "this CUDA toolkit's math headers do not fit this glibc",
        "Install a newer toolkit, or build in one of NVIDIA's containers.",
    ),
    build_environment(
        r"No CUDA toolset found",
        "Visual Studio lacks CUDA's build integration",
        "Install the toolkit again after Visual Studio, or build with Ninja from a developer prompt.",
    ),
    build_environment(
        r"undefined reference to .(cu(?:Mem|Device|GetError)\w+)",
        "the linker did not find NVIDIA's driver library, which has {}",
        "On a builder without a driver, add -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined.",
    ),
    build_environment(
        r"(cannot find ROCm device library|At least ROCM/HIP V[\d.]+ is required|Failed to find ROCm root directory)",
        "ROCm is incomplete or too old: {}",
        "Install a current ROCm with its device libraries, and set HIPCXX to its clang and HIP_PATH to its folder.",
    ),
    build_environment(
        r"Error: (?:no such|unsupported) instruction:? (.*)",
        "the assembler is older than the compiler, and lacks the instruction {}",
        "Update binutils, or build with GGML_NATIVE=OFF.",
    ),
    build_environment(
        r"error: inlining failed in call to .*target specific option mismatch",
        "the compiler misjudged this CPU's instruction sets",
        "Build with GGML_NATIVE=OFF (and GGML_CPU_ARM_ARCH on Arm), or with a newer compiler.",
    ),
    build_environment(
        r"fatal error: .?(filesystem|charconv|string_view|stdatomic\.h)\b",
        "the compiler is too old, and has no <{}>",
        "Use GCC 9, Clang 10 or later. Name it in CC and CXX.",
    ),
    build_environment(
        r"Could NOT find CURL",
        "CMake did not find libcurl",
        "Install its headers (libcurl4-openssl-dev or libcurl-devel), or build with -DLLAMA_CURL=OFF.",
        unless="-- Could",
    ),
    build_environment(
        r"Could NOT find Vulkan ?(.*)",
        "CMake did not find Vulkan {}",
        "Install libvulkan-dev and glslc, or the Vulkan SDK, and set VULKAN_SDK.",
        unless="-- Could",
    ),
    build_environment(
        r"(LLAMA_\w+ is deprecated|Makefile build is deprecated|Build system changed)",
        "the build command is for an older llama.cpp: {}",
        "Build with CMake, and with the GGML_ options, as in `cmake -B build -DGGML_CUDA=ON`.",
    ),
    build_environment(
        r"(CMake [\d.]+ or higher is required)",
        "CMake is too old: {}",
        "Install a newer one, as with `pip install cmake`.",
    ),
    build_environment(
        r"Unsupported gpu architecture '?(\w+)|is set to \"(native)\", but no",
        "nvcc cannot build for the architecture {}",
        "Set CMAKE_CUDA_ARCHITECTURES to the cards that you target. `native` needs a GPU on the builder.",
    ),
    build_environment(
        r"error: .*(?:is not a member of|in namespace) .vk.",
        "the Vulkan headers are too old for this commit",
        "Install newer headers (the Vulkan SDK, or conda-forge's libvulkan-headers), and set VULKAN_SDK.",
    ),
    build_environment(
        r"error: \S+spv\S+ (?:has not been|was not) declared|undeclared identifier .spv.|.spv.: is not a class or"
        r"|error.*spirv\.hpp.{0,3}(?: No such file| file not found)|provided by .SPIRV-Headers",
        "the SPIR-V headers are missing",
        "Install spirv-headers (spirv-headers-devel on Fedora), or the Vulkan SDK, and set VULKAN_SDK.",
    ),
    build_environment(
        r"missing required asset\(s\)|llama-ui-embed failed|CMake Error at \S*ui-(?:assets|download)\.cmake",
        "the web UI's assets are incomplete, or do not fit this commit",
        "Delete tools/ui/dist in the build and in the source: a stale one fails the build even with the UI off. Then "
        "install npm, or build with -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF.",
    ),
    _NO_PACKAGE,
    _NO_TARGET,
    build_environment(
        r"No CMAKE_\w+_COMPILER could be found|is not able to compile a simple test program|CMAKE_(?:C"
        r"|CXX)_COMPILER not set",
        "the compiler does not work",
        "Install a C and C++ compiler, and check CC, CXX and their flags.",
        reason=Reason.BROKEN_COMPILER,
    ),
)
_UNKNOWN_CAUSE = build_environment(
    "",
    "the build failed: {}",
    "Fix this first error; later ones mostly follow from it.",
    reason=Reason.UNKNOWN_BUILD_ERROR,
)

PATTERNS = (_ERROR.pattern, _STOPPED.pattern, *(rule.pattern for rule in _CAUSES))
_SUSPECTS = Sieve((pattern, pattern) for pattern in PATTERNS)
_DIGITS = re.compile(r"\d+")
_WRAPPED_LINES = 4


class _Paragraph:
    """Joins the latest lines again, as they were before CMake or an installer wrapped them."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._last_words: list[str] = []
        self._last_number = 0

    def add(self, line: Line) -> str:
        """Return the text that ends with this line. What it shares with the start of the last line is a prefix."""
        if any(map(str.isalnum, line.text)):  # a progress bar is none of it
            words = _DIGITS.sub("0", line.text).split()
            pairs = enumerate(zip_longest(words, self._last_words))
            prefix = next((at for at, (word, last) in pairs if word != last or word == "--"), len(words))
            own = " ".join(line.text.split()[prefix:])
            goes_on = own and line.number <= self._last_number + 1
            self._parts = [*self._parts[1 - _WRAPPED_LINES :], own] if goes_on else [own]
            self._last_words, self._last_number = words, line.number
        return " ".join(self._parts)


class BuildReader:
    """Finds why a build failed. Call `read` with each line of the log, in order."""

    def __init__(self) -> None:
        self._error: Finding | None = None
        self._heading: Line | None = None
        self._reason: Line | None = None
        self._stopped: Line | None = None
        self._causes: dict[Rule, Finding] = {}
        self._paragraph = _Paragraph()
        self._in_warning = False
        self._quoted_error: Finding | None = None
        """The first error of a compiler that CMake's message quotes."""

    @property
    def has_error(self) -> bool:
        return self._error is not None

    def read(self, line: Line) -> None:
        if self._heading and line.number > self._heading.number + 1:
            self._heading = None
        elif self._heading and line.text and line.number > self._heading.number:
            self._reason = line
        self._in_warning = "CMake Warning" in line.text or (self._in_warning and "CMake Error" not in line.text)
        self._read_alone(line)
        if self._error or self._stopped:  # uv says first that the build failed
            self._read_joined(line, self._paragraph.add(line))

    def _read_joined(self, line: Line, text: str) -> None:
        if not (suspects := _SUSPECTS.sift(text)) or CHATTER.search(text):
            return
        for finding in findings([rule for rule in _CAUSES if rule.pattern in suspects], line._replace(text=text)):
            known = self._causes.get(finding.rule)
            if self._counts(finding) and (not known or (finding.detail and not known.detail)):
                self._causes[finding.rule] = Finding(finding.rule, line, finding.detail)
        error, quoted = _ERROR.search(text), self._quoted_error
        is_new = error and error[0] != "CMake Error" and (not quoted or error[0].startswith(quoted.detail))
        if error and is_new and self._reason and not self._stopped:
            self._quoted_error = Finding(_UNKNOWN_CAUSE, quoted.line if quoted else line, error[0][:200])

    def _read_alone(self, line: Line) -> None:
        suspects = _SUSPECTS.sift(line.text)
        if not suspects or CHATTER.search(line.text):
            return
        if self._error is None and _ERROR.pattern in suspects and (error := _ERROR.search(line.text)):
            self._error = Finding(_UNKNOWN_CAUSE, line, error[0][:200])
            self._heading = line if error[0] == "CMake Error" else None
        if self._stopped is None and _STOPPED.search(line.text) and not _INTERRUPTED.search(line.text):
            self._stopped = line
        new = [rule for rule in _CAUSES if rule.pattern in suspects and rule not in self._causes]
        for finding in findings(new, line):
            if self._counts(finding):
                self._causes[finding.rule] = finding

    def _counts(self, finding: Finding) -> bool:
        if finding.rule is _NO_TARGET:  # it stands alone, two lines below `Target "ggml-cuda" links to:`
            reason = self._reason
            return bool(reason and reason.text.endswith(":") and finding.line.number < reason.number + 3)
        # CMake says the same words in a warning about a package that it can do without.
        in_error = bool(self._error and self._error.detail == "CMake Error") and not self._in_warning
        return finding.rule is not _NO_PACKAGE or in_error

    def failure(self) -> Failure | None:
        first = self._error.line if self._error else self._stopped
        if first is None:
            return None
        lines = [first, *filter(None, [self._reason])]
        for rule in _CAUSES:
            if rule in self._causes:
                return self._causes[rule].failure("build", lines)
        if self._quoted_error:
            return self._quoted_error.failure("build", lines)
        own_words = self._error and self._error.detail != "CMake Error"
        detail = self._error.detail if self._error and own_words else lines[-1].cite().text
        return Finding(_UNKNOWN_CAUSE, first, valid_text(detail)).failure("build", lines)


def is_of_a_build(log: Log) -> bool:
    return any(line.text for line in scan(log, any_of(_BUILDING)))


def diagnose_build(log: Log) -> Failure | None:
    reader = BuildReader()
    for line in scan(log, any_of(PATTERNS)):
        reader.read(line)
    return reader.failure()
