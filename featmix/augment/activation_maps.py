"""Class activation maps: where in an image a network finds a class."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from featmix.backbones.feature_maps import as_map
from featmix.errors import FeatmixError

Predict = Callable[[Tensor], Tensor]


def activation_maps(
    predict: Predict, images: Tensor, classes: Tensor, user: str = "An activation map"
) -> Tensor:
    """M = Σ_k w_k · F_k as (B, h, w), where F is the map that the head pools and `classes` (B, C)
    weighs the logits z. w_k = Σ_positions ∂z / ∂F_k, which is the classifier's own weight for a
    linear head, and has a meaning for any other head too."""
    with torch.no_grad(), _PooledMap() as pooled:
        logits = predict(images)
    if pooled.leaf is None or logits.shape != classes.shape or not logits.requires_grad:
        raise FeatmixError(
            f"{user} needs a network that pools a feature map (C, H, W) and gives one logit a "
            "class. Use a convolutional backbone."
        )
    features = pooled.leaf.detach().movedim(pooled.channel_axis, 1)
    positions = features[0, 0].numel()
    if positions == 1:
        raise FeatmixError(
            f"{user}: on {images.shape[2]} × {images.shape[3]} images this network ends in a "
            "1 × 1 map, which cannot show where the object is. Raise dataset.image_size, or choose "
            "a backbone for small images."
        )
    # Divided among the positions, a float16 weight would underflow.
    (gradient,) = torch.autograd.grad(logits, pooled.leaf, (classes * positions).to(logits.dtype))
    dtype = torch.promote_types(features.dtype, torch.float32)
    weights = gradient.movedim(pooled.channel_axis, 1).to(dtype).mean((2, 3), keepdim=True)
    return (features.to(dtype) * weights).sum(1)


def token_maps(predict: Predict, images: Tensor, classes: Tensor, vit: Any) -> Tensor:
    """A ViT's map (B, h, w): the attention that each patch gets in the last block, times the
    gradient of that attention, as a mean over the heads. A negative product counts as 0.

    Fused attention hides its weights, but that product equals a patch's value times its gradient.
    Grad-CAM of the patches is no substitute: on birds, it marks the background.
    """
    attention, outputs = vit.blocks[-1].attn, []

    def start_graph(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        torch.set_grad_enabled(True)
        return outputs[-1]

    with torch.no_grad(), attention.qkv.register_forward_hook(start_graph):
        logits = predict(images)
    (gradient,) = torch.autograd.grad(logits, outputs[-1], classes.to(logits.dtype))
    values = (outputs[-1].detach() * gradient).unflatten(2, (3, attention.num_heads, -1))[:, :, 2]
    return as_map(vit, values.sum(3).relu(), images.shape[2:]).mean(1)


class _PooledMap(TorchFunctionMode):
    """Starts a graph at the head's global pool, whether it is a module or a plain call."""

    def __init__(self) -> None:
        super().__init__()
        self.source: Tensor | None = None
        self.leaf: Tensor | None = None
        self.channel_axis = 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if not isinstance(out, Tensor):
            return out
        if axis := _axis_left_by_pool(getattr(func, "__name__", ""), args, kwargs, out):
            if args[0] is not self.source:  # a head may pool one map twice
                self.source, self.leaf = args[0], args[0].detach().requires_grad_()
            self.channel_axis = axis
            torch.set_grad_enabled(True)
            return func(self.leaf, *args[1:], **kwargs)
        if self.leaf is not None and out.ndim == 4 and min(out.shape[2:]) > 1:
            # A map follows, so that pool was a block's channel attention.
            self.source = self.leaf = None
            torch.set_grad_enabled(False)
        return out


def _axis_left_by_pool(name: str, args: Any, kwargs: dict[str, Any], out: Tensor) -> int | None:
    """If the call pools all positions of a map, that map's channel axis."""
    if not args or not isinstance(args[0], Tensor) or args[0].ndim != 4:
        return None
    if "pool" in name:
        return 1 if out.shape[2:] == (1, 1) else None
    axes = args[1] if len(args) > 1 else kwargs.get("dim")
    if name != "mean" or not isinstance(axes, tuple | list):
        return None
    kept = {1, 2, 3} - {axis % 4 for axis in axes}
    return kept.pop() if kept in ({1}, {3}) else None
