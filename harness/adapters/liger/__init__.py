"""The adapter for Liger-Kernel."""
