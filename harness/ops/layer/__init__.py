"""The whole MoE layer, forward."""
