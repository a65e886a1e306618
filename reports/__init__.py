"""Run records, and their renderings."""
