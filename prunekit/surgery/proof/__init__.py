"""The proof: a check that removing a group's units gives the same result as zeroing them. A group that fails is locked.

Start at `groups`, which a new pruner calls. It runs a `probe` on the random weights of `stand_ins`, and then checks
`blocks`. Before a real cut, `recheck` and `changes` repeat the proof if the first one does not cover that cut.
"""
