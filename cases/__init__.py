"""What a layer and a case are, and how they are drawn, generated, written and read."""
