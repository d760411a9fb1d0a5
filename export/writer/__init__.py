"""Writes the output directory: graphs, weights and auxiliary files, committed atomically."""
