"""Tensors that say `cuda:0` and keep their values on the CPU, and the dispatch that serves them."""

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulated_gpu import rules
from tests.emulated_gpu.arguments import map_tensors, tensors_in
from tests.emulated_gpu.kernels import name_of


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    card = None  # while one is emulated

    @staticmethod
    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=torch.device("cuda", 0),
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(cls.card, operator, args, kwargs or {})

    def __repr__(self):
        return f"CudaTensor({self.host!r})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def untyped_storage(self):
        return self.host.untyped_storage()

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def record_stream(self, stream):
        pass


class CreatingCudaTensors(TorchDispatchMode):
    """Catches the operators that name a device and have no CUDA tensor yet."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(CudaTensor.card, operator, args, kwargs or {})


def dispatch(card, operator, args, kwargs):
    if kwargs.get("pin_memory"):
        return card.pin(operator(*args, **kwargs | {"pin_memory": False}))
    tensors = tensors_in([*args, *kwargs.values()])
    from_cuda, device = any(each.is_cuda for each in tensors), kwargs.get("device")
    to_cuda = from_cuda if device is None else device.type == "cuda"
    if not from_cuda and not to_cuda:
        return operator(*args, **kwargs)
    if name_of(operator) == "_to_copy":
        rules.check_copy(card, args[0], to_cuda, kwargs.get("non_blocking"))
    elif name_of(operator) == "copy_":
        rules.check_copy(card, args[1], args[0].is_cuda, any(args[2:]))
    elif from_cuda:
        rules.check_operator(card, operator, args, tensors)

    out = _launch(card, operator, args, kwargs | ({"device": "cpu"} if device else {}))
    if torch.Tag.inplace_view in operator.tags:
        _change_metadata(operator, args, kwargs)
        return args[0]
    if operator._schema.is_mutable:
        owners = {id(each.host): each for each in tensors if each.is_cuda}
        return map_tensors(lambda host: owners.get(id(host), host), out)
    return map_tensors(CudaTensor, out) if to_cuda else out


def _launch(card, operator, args, kwargs):
    is_kernel = rules.launches_a_kernel(operator)
    graph = card.capturing if is_kernel else None

    def on_host(tensor):
        # A graph keeps the value that a CPU scalar had at its capture.
        return tensor.host if tensor.is_cuda else tensor.clone() if graph else tensor

    args = map_tensors(on_host, args)
    kwargs = {name: map_tensors(on_host, value) for name, value in kwargs.items()}
    if graph:
        graph.before(operator, args)
    out = card.run(operator, args, kwargs)
    if graph:
        graph.operators.append((operator, args, kwargs, out))
    if is_kernel:
        card.count_launch()
    return out


def _change_metadata(operator, args, kwargs):
    """The wrapper's own shape and strides follow an operator such as `squeeze_`."""
    with no_dispatch():
        included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            operator(*args, **kwargs)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(included)
