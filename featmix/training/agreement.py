"""Whether two ways to compute the same tensors agree, as far as rounding lets one tell.

No fixed tolerance can: in bfloat16, rounding alone changes a new ResNet-110's gradients by about
their own size. So the plain computation runs twice, and its own spread sets the tolerance.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from featmix.training.runtime import Runtime

# By kind, such as "gradients", and then by name.
Results = dict[str, dict[str, Tensor]]
# From a function to apply to the inputs, with the global generators seeded.
Computation = Callable[[Callable[[Tensor], Tensor]], Results]

TIMES_THE_SPREAD = 4
# Relative. Other kernels may tip a ReLU that the repeat did not, even in float32.
LEAST_TOLERANCE, LEAST_FOR_OTHER_KERNELS = 1e-3, 0.05
# Some true gradients are zero, so a tensor counts as at least this fraction of the median one.
LEAST_SIZE = 0.1


class Rejected(Exception):
    """Why a fast path is not used."""


class Reference:
    """The plain computation's results, and how far another's may lie from them.

    With the same kernels, only the order of atomic sums may differ. Other kernels round
    differently, so for them the repeat's inputs move by a rounding error.
    """

    def __init__(self, plain: Computation, runtime: Runtime, seed: int, same_kernels: bool) -> None:
        self._runtime, self._seed = runtime, seed
        self._eps = torch.finfo(getattr(torch, runtime.precision)).eps
        self._expected = self._run(plain, seed)
        if same_kernels:
            repeated = self._run(plain, seed)
            least = 0.0 if runtime.deterministic else max(LEAST_TOLERANCE, self._eps)
        else:
            # On a CPU, compiled dropout has a random stream of its own.
            repeated = self._run(plain, seed + (runtime.device.type == "cpu"), self._nudged)
            least = LEAST_FOR_OTHER_KERNELS
        self._tolerances = {
            kind: _tolerances(tensors, repeated[kind], least)
            for kind, tensors in self._expected.items()
            if tensors
        }

    def require(self, fast: Computation) -> None:
        """Raises `Rejected` unless its results agree."""
        found = self._run(fast, self._seed)
        for kind, tolerances in self._tolerances.items():
            if not tolerances.isfinite().all():
                raise Rejected(f"it cannot be checked, as the plain step overflows in its {kind}")
            if (
                found[kind].keys() != self._expected[kind].keys()
                or not (_distances(self._expected[kind], found[kind]) <= tolerances).all()
            ):
                raise Rejected(f"it differs from the plain step in its {kind}")

    def _run(
        self, computation: Computation, seed: int, change: Callable[[Tensor], Tensor] = torch.clone
    ) -> Results:
        """The results are copied to the host, since a graph overwrites its own."""
        self._runtime.seed_global_generators(seed)
        return {
            kind: {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            for kind, tensors in computation(change).items()
        }

    def _nudged(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x.clone()
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        return x.clone().mul_((1 + self._eps * noise).to(x.device))


def _tolerances(expected: dict[str, Tensor], repeated: dict[str, Tensor], least: float) -> Tensor:
    sizes = torch.stack([tensor.double().norm() for tensor in expected.values()])
    sizes = sizes + LEAST_SIZE * sizes.median()
    spreads = _distances(expected, repeated)
    # A small tensor's own spread may be near zero by chance.
    typical = (spreads / sizes).nan_to_num().median() * sizes
    return TIMES_THE_SPREAD * spreads.maximum(typical) + least * sizes


def _distances(expected: dict[str, Tensor], found: dict[str, Tensor]) -> Tensor:
    return torch.stack([torch.dist(expected[n].double(), found[n].double()) for n in expected])
