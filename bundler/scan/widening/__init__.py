"""What else travels, and is pinned, where the scan cannot prove that it has found everything."""
