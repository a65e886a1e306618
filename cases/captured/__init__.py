"""Calls captured in production: safetensors files whose tensors are named as a target's parameters."""
