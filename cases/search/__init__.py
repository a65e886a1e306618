"""The search space: which cases are valid, and how they are drawn and swept."""
