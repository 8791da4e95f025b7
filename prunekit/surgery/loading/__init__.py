"""Loads a pruned checkpoint into a freshly built model, for `pk.load_state_dict`.

Start at `resizing`. `weight_files` and `plain_data` read the file, `checkpoints` finds the state dict in it, and
`shapes` and `size_attributes` work out the plan that shrinks the model to fit.
"""
