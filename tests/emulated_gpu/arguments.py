"""The tensors among an operator's arguments. torch's pytrees would double the emulator's time."""

from torch import Tensor


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, each) for each in value])
    return function(value) if isinstance(value, Tensor) else value
