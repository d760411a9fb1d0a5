"""Models larger than memory, and the time to start. docs/running/memory.md has the figures."""
