"""The experiments that narrow a failure down. diagnose/rules.py says when each is run, and what it means."""
