"""Worker processes, which a target may crash or hang without harm."""
