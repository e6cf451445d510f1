"""A faster forward pass for PEFT's plain LoRA layers. Their weights, names and files stay PEFT's own."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn


class FusedLinear(Linear):
    """PEFT widens the input to the adapter's float32, only for autocast to narrow it again, and then scales and adds
    in two more passes over the output. This does neither.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or self.merged or self.lora_variant:
            return super().forward(x, *args, **kwargs)
        result = self.base_layer(x)
        for name in self.active_adapters:
            down, up = self.lora_A[name], self.lora_B[name]
            if up.bias is not None or not (x.dtype == down.weight.dtype or torch.is_autocast_enabled(x.device.type)):
                return super().forward(x)
            narrow = down(self.lora_dropout[name](x)).flatten(0, -2)
            result = torch.addmm(result.flatten(0, -2), narrow, up.weight.T, alpha=self.scaling[name]).view_as(result)
        return result


def fuse_adapters(net: nn.Module) -> None:
    for module in net.modules():
        if type(module) is Linear:
            module.__class__ = FusedLinear
