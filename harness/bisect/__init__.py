"""Finds the first bad commit or release between a good and a bad one. `session.bisect` is the entry."""
