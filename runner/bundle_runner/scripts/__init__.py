"""Programs that stand alone, whose text the laptop sends. They are no part of a bundle."""
