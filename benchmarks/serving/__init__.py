"""Benchmarks of `qmoe serve`. Run each as `python -m benchmarks.serving.NAME`."""
