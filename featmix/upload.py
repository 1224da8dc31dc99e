"""Copies to the device that do not make the host wait."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        if torch.cuda.is_current_stream_capturing():
            # Replays would read the host's buffer long after it has been freed.
            raise RuntimeError("the step uploads a tensor, which a CUDA graph cannot hold")
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
