"""The adapter for single stages of vLLM."""
