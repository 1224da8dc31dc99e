"""What an operator computes, where CUDA's kernel is not simply the CPU's."""

from functools import cache

import torch

from tests.emulated_gpu.arguments import map_tensors

aten = torch.ops.aten
# Tensor cores add in float32, which is also far faster on most CPUs.
ON_TENSOR_CORES = {"convolution", "convolution_backward", "mm", "addmm", "bmm"}


@cache
def name_of(operator):
    return operator._schema.name.partition("::")[2]


def compute(operator, args, kwargs):
    name = name_of(operator)
    if name == "cudnn_batch_norm":
        return (*aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8))
    if name == "cudnn_batch_norm_backward":
        x, gradient, *statistics, eps, _ = args
        return aten.native_batch_norm_backward(gradient, x, *statistics, True, eps, [True] * 3)
    if name in ON_TENSOR_CORES and (dtype := args[0].dtype) in (torch.float16, torch.bfloat16):
        assert {arg.dtype for arg in args if isinstance(arg, torch.Tensor)} == {dtype}, name
        out = operator(*map_tensors(torch.Tensor.float, args), **kwargs)
        return map_tensors(lambda tensor: tensor.to(dtype), out)
    if name in ("_log_softmax", "_softmax") and args[2]:  # half_to_float
        return operator(args[0].float(), args[1], False)
    if name in ("_log_softmax_backward_data", "_softmax_backward_data"):
        return operator(*args[:3], args[0].dtype).to(args[3])
    if name == "avg_pool2d_backward" and not args[1].is_contiguous():
        # As in pytorch/pytorch#188344, the channels-last kernel forgets the padding's offset.
        padding = args[4]
        return operator(*args, **kwargs).roll((padding[0], padding[-1]), (-2, -1))
    return operator(*args, **kwargs)
