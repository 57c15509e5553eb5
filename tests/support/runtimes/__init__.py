"""Stand-ins for the vendors' runtimes, on which llama.cpp's real CUDA and HIP backends run without a GPU."""

import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CUDA_LIBRARIES = ("libcudart.so.12", "libcublas.so.12", "libcuda.so.1")
_COMPILE = ["cc", "-shared", "-fPIC", "-w"]

# The driver's files, in a /dev of this command's own.
_WITH_NODES = """
mount -t tmpfs none "$0" || exit
for name in null zero full random urandom tty; do touch "$0/$name"; mount --bind /dev/$name "$0/$name"; done
mkdir "$0/pts" "$0/shm"
mount -t devpts -o newinstance,ptmxmode=666 none "$0/pts"
ln -s pts/ptmx "$0/ptmx"; ln -s /proc/self/fd "$0/fd"
touch "$0/$1"; shift
mount --rbind "$0" /dev && exec "$@"
"""


def with_device_node(folder, node):
    """The start of a command line that runs a program on a host that has /dev/NODE."""
    folder.mkdir(exist_ok=True)
    return ["unshare", "-rm", "sh", "-c", _WITH_NODES, str(folder), node]


def _successes(backend, pattern):
    """C source in which each function that the backend calls, and runtime.c lacks, reports success."""
    listed = subprocess.check_output(["nm", "-D", "--undefined-only", backend], text=True)
    names = re.findall(rf" ((?:{pattern})\w+)", listed)
    return "".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in names)


def build_nvml(folder):
    folder.mkdir(exist_ok=True)
    subprocess.run([*_COMPILE, HERE / "nvml.c", "-o", folder / "libnvidia-ml.so.1"], check=True)
    return folder


def build_cuda(prefix, folder):
    """Write the libraries for the binaries and headers in a conda prefix into `folder`."""
    build_nvml(folder)
    (folder / "rest.c").write_text(_successes(prefix / "lib/libggml-cuda.so", "cu|__cuda"))
    (include,) = prefix.glob("targets/*/include")
    (folder / "versions").write_text("libcublas.so.12 { cublas*; }; libcudart.so.12 { cuda*; __cuda*; };")
    sources = [HERE / "runtime.c", folder / "rest.c", f"-I{include}", f"-Wl,--version-script={folder}/versions"]
    subprocess.run([*_COMPILE, *sources, "-o", folder / "runtime.so"], check=True)
    for name in CUDA_LIBRARIES:
        (folder / name).symlink_to("runtime.so")
    return folder


def build_hip(backend, folder, launcher=()):
    """Return the library to preload. `launcher` runs the compiler where HIP's headers are."""
    folder.mkdir(exist_ok=True)
    (folder / "rest.c").write_text(_successes(backend, "hip|__hip|rocblas"))
    sources = [HERE / "runtime.c", folder / "rest.c", "-DHIP"]
    subprocess.run([*launcher, *_COMPILE, *sources, "-o", folder / "runtime.so"], check=True)
    return folder / "runtime.so"
