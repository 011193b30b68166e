"""Reads and writes hva's own files."""
