"""Programs that stand alone, whose text the laptop sends. A bundle has only `metric_files`."""
