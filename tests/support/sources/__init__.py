"""Checkpoints as their publishers write them, and a Hub that serves them."""
