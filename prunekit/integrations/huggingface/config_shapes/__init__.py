"""Implements `fit_config=True`, which prunes only to shapes that the model's Hugging Face config can describe.

Start with `space.py`, which records those shapes. `analysis.py` fills that record once, with the help of `probing.py`,
`axes.py` (widths) and `stacks.py` (layer counts). In each round, `selection.py` searches it in the steps of `walk.py`.
`proof.py` checks each finding and each cut against a model that transformers builds from the changed config.
"""
