"""Run a user's model without changing it, and record what it does.

`sandbox` makes a run safe and repeatable, with the help of `snapshots` and `bounds`. Three recorders run inside it:

- `profiling` counts MACs (`mac_formulas`) and notes shapes, from which `batches` works out the batch size.
- `recording` lists the steps that `channels/` follows. `trace` and `marks` define them.
- `tape` lists torch calls so that they can be replayed. Finding residual blocks and reconstruction use it.
"""
