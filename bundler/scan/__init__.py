"""What a function needs: a graph of modules, files and distributions, found without running it."""
