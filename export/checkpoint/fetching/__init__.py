"""Locates a model's files, locally or on the Hub, and downloads them on demand."""
