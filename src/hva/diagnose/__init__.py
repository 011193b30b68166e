"""Finds the cause and the remedy of a failure. The package is pure: it reads no file and calls no driver."""
