"""Follow labels through a trace, and gather the coupled ones into groups.

Read `flow`, `partition` and `grouping`, in that order. The other modules each handle one complication:

- `storages` makes labels follow views and in-place writes.
- `weights` and `functional` handle layers that are written as functions, such as `F.linear(x, self.weight)`.
- `standardised` finds the layers that normalise their own weight.
- `query_heads` and `mixtures` add the groups that cut across the others.
- `experts`, `unreached`, `unread_sizes` and `other_methods` protect the parts of a model that the example did not run.
"""
