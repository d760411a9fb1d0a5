"""The Python binding of the native library."""
