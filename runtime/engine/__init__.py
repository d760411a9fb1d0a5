"""The engine, its scheduling policies and the sequences that they manage."""
