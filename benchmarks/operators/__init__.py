"""Benchmarks of single operators. Run one as `python -m benchmarks.operators.NAME`."""
