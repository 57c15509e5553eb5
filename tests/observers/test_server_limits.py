import pytest

from harness.observers.live_process import gpu_layers, is_cpu_only

HOST = ["/lib/libggml-base.so.0", "/lib/libggml-cpu-haswell.so"]


@pytest.mark.parametrize(
    ("line", "mapped", "expected"),
    [
        ("-dev none", [], True),
        ("-dev none --device Vulkan0", [], False),
        ("-dev none -ot .*=Vulkan0", [], False),
        ("", HOST, True),
        ("", [*HOST, "/lib/libggml-vulkan.so"], False),
    ],
)
def test_a_process_that_can_use_only_the_cpu(line, mapped, expected):
    assert is_cpu_only(line.split(), mapped) == expected


@pytest.mark.parametrize(("line", "expected"), [("-ngl 9 --n_gpu_layers 0", 0), ("-ngl all", None), ("-ngl -1", None)])
def test_the_last_number_of_layers_counts(line, expected):
    assert gpu_layers(line.split()) == expected
