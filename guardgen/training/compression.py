"""Hidden states in 256 bytes a token and layer, whatever the model's width.

A layer's states are standardised and projected on their first principal components. That is
linear, so a network that is fitted on the result takes it into its first matrix.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from guardgen.detectors.corrections import unit_scale

COMPONENTS = 256
SAMPLE_TOKENS = 40_000
_STEPS = 16  # to a standard deviation, so that int8 holds eight on either side
_CHUNK = 4096
_ITERATIONS, _SPARE = 4, 64


@dataclass(frozen=True)
class Projection:
    mean: torch.Tensor  # [layers, width]
    basis: torch.Tensor  # [layers, width, components], each of which has unit variance
    gain: torch.Tensor  # [layers, components]: the strong components count for more

    @classmethod
    def fit(cls, sample: Iterable[torch.Tensor]) -> "Projection":
        """One `[tokens, width]` a layer."""
        return cls(*map(torch.stack, zip(*map(_principal, sample), strict=True)))

    def to(self, device: torch.device) -> "Projection":
        return Projection(*(tensor.to(device) for tensor in vars(self).values()))

    def codes(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        """One `[tokens, width]` a layer, to `[tokens, layers, components]` in int8."""
        layers = zip(states, self.mean, self.basis, strict=True)
        along = [
            (unit_scale(x.to(mean.device).float()) - mean) @ basis for x, mean, basis in layers
        ]
        return (torch.stack(along, dim=1) * _STEPS).round().clamp(-127, 127).to(torch.int8)

    def inputs(self, codes: torch.Tensor) -> torch.Tensor:
        """For a network: `[layers, tokens, components]`."""
        return codes * (self.gain[:, None] / _STEPS)

    def folded(
        self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A linear map of `inputs`, as one of the states' directions."""
        weight = (weight @ (self.basis * self.gain[:, None]).mT).to(dtype)
        return weight, bias - (weight.float() @ self.mean[..., None])[..., 0]


def _principal(states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    chunks, (tokens, width) = states.split(_CHUNK), states.shape
    mean = torch.stack([unit_scale(chunk.float()).sum(0) for chunk in chunks]).sum(0) / tokens
    covariance = mean.new_zeros(width, width)
    for centred in (unit_scale(chunk.float()) - mean for chunk in chunks):
        covariance.addmm_(centred.T, centred, alpha=1 / tokens)
    deviation = covariance.diagonal().sqrt().clamp(min=1e-3)
    covariance.div_(deviation).div_(deviation[:, None])

    # Subspace iteration: a whole eigendecomposition takes minutes at a large model's width.
    start = torch.randn(width, COMPONENTS + _SPARE, generator=torch.Generator().manual_seed(0))
    span = start.to(states.device)
    for _ in range(_ITERATIONS):
        span = torch.linalg.qr(covariance @ span).Q
    variance, vectors = (t.flip(-1) for t in torch.linalg.eigh(span.T @ covariance @ span))
    # A small sample says nothing of the directions that it hardly varies in.
    spread = variance[:COMPONENTS].clamp(min=0.05).sqrt()
    basis = span @ vectors[:, :COMPONENTS] / deviation[:, None] / spread
    return mean, basis, (spread / spread.mean()).sqrt()
