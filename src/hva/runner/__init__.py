"""Carries a run from its settings to its report, a module for each stage."""
