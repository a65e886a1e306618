"""Choosing cases, running them, and turning failures into findings. `session` is the entry point."""
