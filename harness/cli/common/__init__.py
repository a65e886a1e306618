"""What several commands share: their arguments, and how a run is shown."""
