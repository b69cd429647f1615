"""Measures bundle beside a peer or a floor, in the same run. It needs the package index."""
