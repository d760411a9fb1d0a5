"""Per-sequence caches, the prefix cache, and the memory that they may use."""
