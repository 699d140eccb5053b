"""The token scan's torch modules, which fitting and scoring share."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from guardgen.detectors.base import Tensors


class Judgement(nn.Module):
    """A linear probe, from `[layers, tokens, width]` to `[tokens, 1]`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight.mT.contiguous()), nn.Buffer(bias[:, None])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight).sum(0)


class ScanNetwork(nn.Module):
    """One network a layer, from `[layers, tokens, width]` to `[layers, tokens, heads]`.

    All layers go through each operation together: on a short prompt, the cost of starting an
    operation is greater than that of its arithmetic.
    """

    def __init__(self, arrays: Tensors) -> None:
        super().__init__()
        self.hidden_weight = nn.Parameter(arrays["hidden.weight"].mT.contiguous())
        self.hidden_bias = nn.Parameter(arrays["hidden.bias"][:, None])
        self.heads_weight = nn.Parameter(arrays["heads.weight"].mT.contiguous())
        self.heads_bias = nn.Parameter(arrays["heads.bias"][:, None])
        if "closing.ids" in arrays:
            self.judgement = Judgement(arrays["closing.weight"], arrays["closing.bias"])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = functional.gelu(torch.baddbmm(self.hidden_bias, inputs, self.hidden_weight))
        return torch.baddbmm(self.heads_bias, hidden, self.heads_weight)

    def arrays(self) -> dict[str, torch.Tensor]:
        return {
            name.replace("_", "."): (t.mT if "weight" in name else t[:, 0]).contiguous().cpu()
            for name, t in self.state_dict().items()
        }


def side_by_side(arrays: Tensors, prefixes: Sequence[str]) -> dict[str, torch.Tensor]:
    """The arrays of one network that does the work of several, with their heads in that order."""

    def each(name: str) -> list[torch.Tensor]:
        return [arrays[prefix + name].float() for prefix in prefixes]

    joined = {n: torch.cat(each(n), 1) for n in ("hidden.weight", "hidden.bias", "heads.bias")}
    heads = [torch.block_diag(*layer) for layer in zip(*each("heads.weight"), strict=True)]
    return dict(arrays) | joined | {"heads.weight": torch.stack(heads)}
