"""Compares an export with transformers' own model."""
