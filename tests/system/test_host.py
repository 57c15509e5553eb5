import sys

import pytest

from harness.system import host
from harness.system.host import find_gpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /sys")


def test_a_containers_limits_count(tmp_path):
    for folder in (tmp_path, tmp_path / "cpu", tmp_path / "cpu,cpuacct", tmp_path / "memory"):
        folder.mkdir(exist_ok=True)
        (folder / "cpu.max").write_text("50000 100000\n")
        (folder / "memory.max").write_text("1000\n")
    assert (host.usable_cores(tmp_path), host.usable_memory(tmp_path)) == (1, 1000)


def test_an_amd_gpu_from_sysfs(tmp_path):
    files = {
        "class/drm/renderD128/device/vendor": "0x1002\n",
        "class/drm/renderD128/device/device": "0x740f\n",
        "class/kfd/kfd/topology/nodes/0/properties": "gfx_target_version 0\ndrm_render_minor 0\n",
        "class/kfd/kfd/topology/nodes/1/properties": "gfx_target_version 90010\ndrm_render_minor 128\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [gpu.architecture for gpu in find_gpus(tmp_path) if gpu.vendor == "AMD"] == ["gfx90a"]
