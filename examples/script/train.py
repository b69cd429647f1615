"""An ordinary training script, which knows nothing of bundle."""

import argparse
import csv
import importlib
import json
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--config", required=True)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--out", default="runs")
args = parser.parse_args()

config = json.loads(Path(args.config).read_text())
model = importlib.import_module(config["model"]).Model()
with open(config["data"]) as file:
    points = [(float(x), float(y)) for x, y in csv.reader(file)]

for _ in range(args.epochs):
    loss = model.step(points, config["lr"])
print(f"loss {loss:.4f} after {args.epochs} epochs")

Path(args.out).mkdir(exist_ok=True)
Path(args.out, "model.json").write_text(json.dumps(vars(model)))
