"""The backward pass, in the forward's `Estimate`s: each value is the exact gradient, with its budget."""
