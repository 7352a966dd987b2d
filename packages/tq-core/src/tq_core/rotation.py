"""Seeded random rotations."""

import numpy as np
import torch


def random_rotation(dim: int, seed: int) -> torch.Tensor:
    """A uniformly distributed orthogonal float32 matrix, `[dim, dim]`, on the CPU."""
    # NumPy guarantees RandomState's stream across releases, which neither Generator nor torch does.
    gaussian = np.random.RandomState(seed).standard_normal((dim, dim))
    q, r = torch.linalg.qr(torch.from_numpy(gaussian))
    return (q * r.diagonal().sign()).float()
