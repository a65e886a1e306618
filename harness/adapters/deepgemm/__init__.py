"""The adapter for DeepGEMM."""
