"""Starts one agent on each host, and relays their messages."""
