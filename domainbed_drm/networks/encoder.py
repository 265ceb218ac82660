"""What every featurizer has in common."""

from torch import Tensor, nn


class Encoder(nn.Module):
    n_outputs: int

    def encode(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.encode(x)
