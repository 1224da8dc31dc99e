"""What CUDA refuses, and when it makes the host wait."""

from functools import cache

import torch

from tests.emulated_gpu.kernels import name_of

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
READ_BACK = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount", "nms"),
}
# Pointwise operators take a CPU scalar beside CUDA tensors, and these do not.
NO_HOST_SCALARS = {
    *("cat", "stack", "index_select", "gather", "scatter", "scatter_"),
    *("mm", "addmm", "convolution"),
}
NONDETERMINISTIC = {
    *("_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "avg_pool3d_backward"),
    *("upsample_bicubic2d_backward", "upsample_bilinear2d_backward", "grid_sampler_2d_backward"),
    *("_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward", "histc", "put_"),
    *("nll_loss2d_forward", "reflection_pad1d_backward", "_roi_align_backward"),
}
NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "detach"),
    *("_unsafe_view", "lift_fresh", "_local_scalar_dense", "is_same_size"),
}


@cache
def launches_a_kernel(operator):
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not is_view and name_of(operator) not in NO_KERNEL


def check_copy(card, source, to_cuda, non_blocking):
    if source.is_cuda == to_cuda:
        return
    if not non_blocking:
        card.wait("blocking upload" if to_cuda else "download")
    elif to_cuda and not card.is_pinned(source):
        card.wait("upload from pageable memory")


def check_operator(card, operator, args, tensors):
    name = name_of(operator)
    if name in INDEXING and args[0].is_cuda:
        _check_indices(card, name, args)
        tensors = [value for value in args[2:3] if isinstance(value, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not tensor.is_cuda]
    writes_to_host = operator._schema.is_mutable and any(args[0] is each for each in on_host)
    if any(t.ndim for t in on_host) or (on_host and name in NO_HOST_SCALARS) or writes_to_host:
        raise RuntimeError(f"Expected all tensors to be on the same device ({operator})")
    if name in READ_BACK:
        card.wait(name)
    if name in NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} does not have a deterministic implementation")
    if name.startswith("_fused_"):
        lists = [each for each in args[:4] if isinstance(each, list) and each]
        if any(len(set(map(_layout, group))) > 1 for group in zip(*lists, strict=True)):
            raise RuntimeError("params, grads and states must have same dtype, device, and layout")


def _check_indices(card, name, args):
    fills_with_scalar = name != "index" and args[2].numel() == 1 and not args[2].is_cuda
    for index in (each for each in args[1] if each is not None):
        if not index.is_cuda:
            card.wait("index from the host")
        elif index.dtype == torch.bool and not fills_with_scalar:
            card.wait("boolean index")


def _layout(tensor):
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    return tensor.dtype, tuple(stride for stride, size in steps if size > 1)
