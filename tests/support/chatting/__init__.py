"""Models with real chat templates, whose replies a test dictates."""
