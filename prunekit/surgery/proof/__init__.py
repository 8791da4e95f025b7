"""Prove each group by cutting stand-in weights with the same code as a prune."""
