"""Follows each part over saved reports."""
