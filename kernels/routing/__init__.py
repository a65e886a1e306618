"""Router logits, top-k, and the sort by expert."""
