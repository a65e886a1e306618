"""From a checkpoint to weights on the GPU."""
