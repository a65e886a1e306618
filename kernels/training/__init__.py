"""The layer under autograd: a forward pass that keeps the pre-activations, and the backward pass."""
