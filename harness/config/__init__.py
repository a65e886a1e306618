"""`[tool.moehunt]` of the user's pyproject.toml, for the commands and the pytest plugin alike."""
