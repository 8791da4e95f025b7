"""What each layer family does to channels, and the code that lives on inside a pruned model.

Read `rules` first. `adapting` then makes more attention prunable, with `attention`, `swin` and `head_sizes`. `removed`
and `own_sizes` hold what a prune leaves in a model. Pickled models name these modules, so they must not move.
"""
