"""Seeded random tensors."""

from functools import partial
from operator import methodcaller

import torch

# In a shape, this stands for the maker's number of rows, which tests vary.
ROWS = "rows"

# These say how to draw a tensor, for a case to do later with any maker.
normal = partial(methodcaller, "normal")
positive = partial(methodcaller, "positive")
indices = partial(methodcaller, "indices")
norm_weight = partial(normal, mean=1.0, scale=1 / 8)
linear_weight = partial(normal, scale=0.02)


class Maker:
    """Draws the same values on every device."""

    def __init__(self, device, dtype=torch.float32, rows=5, seed=0):
        self.device, self.dtype, self.rows = device, dtype, rows
        self.generator = torch.Generator().manual_seed(seed)
        self._angles = None

    def _sizes(self, shape):
        return [self.rows if size == ROWS else size for size in shape]

    def put(self, values, dtype=None, grad=True):
        return values.to(self.device, dtype or self.dtype).requires_grad_(grad)

    def draw(self, *shape):
        return torch.randn(self._sizes(shape), generator=self.generator)

    def normal(self, *shape, scale=1.0, mean=0.0, dtype=None, grad=True):
        return self.put(self.draw(*shape) * scale + mean, dtype, grad)

    def positive(self, *shape, dtype=None):
        return self.put(self.draw(*shape).abs() + 0.25, dtype, grad=False)

    def indices(self, limit, *shape, ignored=None):
        indices = torch.randint(limit, self._sizes(shape), generator=self.generator)
        if ignored is not None:
            indices.view(-1)[1::3] = ignored
        return indices.to(self.device)

    def angles(self, *shape):
        """Asked for the same shape again, it repeats them, so that cosines and sines agree."""
        if self._angles is None or list(self._angles.shape) != self._sizes(shape):
            self._angles = self.draw(*shape).float() * torch.pi
        return self._angles


class BenchmarkMaker(Maker):
    """Draws in bf16 on the device itself, since a benchmark's tensors are large."""

    def __init__(self, device):
        super().__init__(device, torch.bfloat16)
        torch.manual_seed(0)

    def draw(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device)
