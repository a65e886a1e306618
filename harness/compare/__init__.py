"""Two targets on the same cases: what NEW does that OLD did not."""
