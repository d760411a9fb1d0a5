"""Runs a model on a GPU provider: CUDA or WebGPU."""
