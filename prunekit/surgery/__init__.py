"""The only code that slices a model's tensors and resets its size attributes, all or nothing.

Read `plan` (a prune as data), `apply` (which carries a plan out) and `journal` (the undo), in that order. The other
modules each update one thing that must follow a cut. `proof/` and `loading/` are built on the same `apply`.
"""
