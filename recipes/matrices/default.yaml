# The six backends at two pins. docs/reference/matrices.md explains every key.
recipes: [cpu, metal, cuda, vulkan, hip, sycl]
pins: [default, v0.7.0]

# In CI, a cell without labels goes to a hosted runner, which has no GPU and so only builds it, in an image with its
# toolkit. To verify it, replace the image by your runner's labels, as in `labels: [self-hosted, cuda]`.
# These are the vendors' smaller images: a hosted runner's disk may not hold the complete ones.
rules:
  - {recipe: cuda, image: "nvidia/cuda:13.0.0-devel-ubuntu24.04"}
  - {recipe: hip, image: "rocm/dev-ubuntu-24.04:6.4"}
  - {recipe: sycl, image: "intel/deep-learning-essentials:2025.3.3-0-devel-ubuntu24.04"}
