from pathlib import Path

import numpy as np

DATA = Path(__file__).parent.parent / "data"


def load():
    table = np.loadtxt(DATA / "spirals.csv", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1].astype(int)
