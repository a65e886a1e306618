"""The adapter for SonicMoE."""
