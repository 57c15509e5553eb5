"""The toolkit of each backend."""

from harness.toolkits.base import Toolkit
from harness.toolkits.cuda import Cuda
from harness.toolkits.hip import Hip
from harness.toolkits.sycl import Sycl

_TOOLKITS = {"cuda": Cuda(), "hip": Hip(), "sycl": Sycl()}


def toolkit_for(backend: str) -> Toolkit:
    return _TOOLKITS.get(backend, Toolkit())
