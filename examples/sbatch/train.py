"""Fits a line to noisy points, and writes its slope to results/SEED.json."""

import argparse
import json
import random
import statistics
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--points", type=int, default=100)
args = parser.parse_args()

noise = random.Random(args.seed)
xs = list(range(args.points))
slope, _ = statistics.linear_regression(xs, [2 * x + noise.gauss(0, 5) for x in xs])
print(f"seed {args.seed}: slope {slope:.3f}")

Path("results").mkdir(exist_ok=True)
Path(f"results/{args.seed}.json").write_text(json.dumps({"slope": slope}))
