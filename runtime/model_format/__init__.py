"""A model directory: its files, their checksums, and the ModelSpec of each graph."""
