"""From a batch of ids to pooled tensors, and from their gradients back to the tables."""
