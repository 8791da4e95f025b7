"""How a model's own code uses sizes, and which integer attributes must shrink with a group."""
