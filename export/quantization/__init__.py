"""Quantizes the entries of a plan and writes them to the weight file."""
