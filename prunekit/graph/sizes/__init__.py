"""Find the size attributes: integers such as `self.num_heads` that must shrink when a group does.

While the model is traced, `tracked_integers` stand in for its integers, and `size_uses` notes where they are passed as
sizes. Once there are groups, `size_attributes` matches those uses with the channels that they count.
"""
