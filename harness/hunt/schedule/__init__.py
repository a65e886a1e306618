"""Which cases a hunt runs, and in which order."""
