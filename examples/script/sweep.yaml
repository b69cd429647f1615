command: train.py --config configs/line.json --epochs {epochs}
sweep:
  epochs: [10, 100, 1000]
