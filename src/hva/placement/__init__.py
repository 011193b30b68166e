"""Works out a host's fabric, and which devices each rank gets. Pure functions."""
