import pytest
import timm
import torch
import torch.nn.functional as F

import featmix
from tests.training.trainers import trained, trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.avg_pool2d(x, 3, 2, (0, 1), ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 2),
    ],
)
def test_an_average_pool_has_the_cpus_gradient(pool, channels):
    x = torch.randn(2, 7, 7, channels, generator=torch.Generator().manual_seed(0))
    gradients = []
    with trainer(
        featmix.create_backbone("cifar_resnet", 4, depth=8), device="cuda"
    ).runtime.configured():
        for device in ("cpu", "cuda"):
            moved = x.to(device).permute(0, 3, 1, 2).requires_grad_()
            gradients += torch.autograd.grad(pool(moved).square().sum(), moved)
    torch.testing.assert_close(*gradients, check_device=False)


@pytest.mark.parametrize("switches", [{"recompute": True}, {"cuda_graph": True}], ids=str)
def test_a_poolformer_trains_as_on_the_cpu(switches):
    torch.manual_seed(0)
    small = {"depths": (1, 1), "dims": (8, 16), "layer_scale_init_values": None}
    model = timm.models.MetaFormer(
        num_classes=4, token_mixers=timm.models.metaformer.Pooling, **small
    )
    on_gpu = trained(trainer(model, device="cuda", **switches))
    torch.testing.assert_close(
        on_gpu, trained(trainer(model)), atol=1e-5, rtol=1e-4, check_device=False
    )
