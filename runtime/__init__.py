"""Runs an exported model. Nothing here imports the exporter, torch or transformers' models."""
