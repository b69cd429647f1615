import numpy as np


def estimate(points: int = 1_000_000, seed: int = 0) -> float:
    """Estimates pi from how many random points of a square fall inside its circle."""
    x, y = np.random.default_rng(seed).random((2, points))
    inside = int((x**2 + y**2 < 1).sum())
    print(f"{inside:,} of {points:,} points are inside")
    return 4 * inside / points
