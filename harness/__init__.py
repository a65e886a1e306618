"""The hunt: commands, workers, targets and the judge."""
