"""Decides which units to remove. It takes scores from `scoring`, gives a `Plan` to `surgery`, and changes no model.

A unit is the smallest part of a group that can go: a channel, an attention head, or a whole residual block. A group's
width is its number of units, and a group is "open" if it is neither locked nor ignored.

When a pruner is made, `settings` checks its options, `ignoring` and `colours` find the groups to leave whole, and
`targets` builds the cost that `keep` is measured in. A `SubModel` then tracks the units that are left, `limits` says
how narrow each group may get, and `reach` refuses a target that lies beyond those limits.

One prune goes through these modules, which `pruner.engine.Engine.plan` calls:

1. `ranking` asks the criterion for each unit's score, and subtracts what repair will restore.
2. `rounds` works out the cost to reach in this round, and adds the default `floors`.
3. `selection` removes the units with the lowest score per cost saved, unless a `constraint` chooses otherwise.
4. `proven` plans again if the model fails at the new widths.
5. `events` describes the plan for the user.

`Pruner.remove` takes `by_hand` in place of the first three steps.
"""
