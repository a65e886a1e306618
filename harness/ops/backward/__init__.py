"""The backward pass of the layer or of a stage, as an op."""
