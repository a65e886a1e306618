"""The layer's stages, on plain tensors."""
