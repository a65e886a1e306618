"""The MoE layer of vLLM's own model classes."""
