"""From a queued job to its state, its log, its result and its files."""
