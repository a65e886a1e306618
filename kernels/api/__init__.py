"""The public entry points: argument checks, custom ops and the module."""
