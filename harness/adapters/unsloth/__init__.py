"""The adapter for Unsloth."""
