"""Choosing cases, and turning failures into findings."""
