"""Speculative decoding: proposes draft tokens, which one forward pass verifies."""
