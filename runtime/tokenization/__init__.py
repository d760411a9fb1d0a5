"""From text and messages to tokens, and back."""
