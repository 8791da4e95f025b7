"""Read a pruned checkpoint, and shrink a fresh model to its shapes."""
