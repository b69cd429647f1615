"""What sweeps, Hydra's launcher and parallel loops call in place of the user's function."""
