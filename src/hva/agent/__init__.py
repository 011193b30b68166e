"""Supervises the workers of one host."""
