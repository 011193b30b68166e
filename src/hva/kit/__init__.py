"""The tools for writing a check."""
