"""Writes data/spirals.csv: three noisy, interleaved spirals."""

import numpy as np

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    labels, radius = rng.integers(3, size=600), rng.uniform(0.1, 1, 600)
    angle = 2 * np.pi * (labels / 3 + radius) + rng.normal(0, 0.45, 600)
    table = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), labels])
    np.savetxt("data/spirals.csv", table, "%.3f,%.3f,%d", header="x,y,arm", comments="")
