"""Equals of stock blocks that can lose heads. Pickled models name these classes, so they stay here."""
