# The Vulkan build on Mesa's lavapipe, which computes on the CPU.
# It exercises the offload code without a GPU, and says nothing about any GPU.
source: default
backend: vulkan
run:
  env:
    VK_LOADER_DRIVERS_SELECT: "*lvp*"  # hide the other drivers, so that lavapipe is device 0
    GGML_VK_VISIBLE_DEVICES: "0"       # llama.cpp skips a software device unless it is named
expect:
  device: llvmpipe
  software_device: true
witnesses:
  arithmetic: off  # one small batch: Mesa takes ten minutes to compile the kernels of all cases
