"""The sections of `gpus.py`. Each returns a JSON-serializable result."""
