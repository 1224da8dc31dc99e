"""One CUDA device, emulated on the CPU, for torch's CUDA build.

Tensors say `cuda:0` and carry CUDA's dispatch keys, so featmix's CUDA branches, autocast, loss
scaling and torch's choice of backend are the real ones. CONTRIBUTING.md lists its limits.
"""

from tests.emulated_gpu.device import emulating, why_unavailable

__all__ = ["emulating", "why_unavailable"]
