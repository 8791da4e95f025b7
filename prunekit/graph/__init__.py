"""Work out which channels of a model must be removed together, and return that as a frozen `Graph`.

Take `conv1 -> bn -> relu -> conv2`. Removing filter 3 of `conv1` also removes entry 3 of `bn`, and input channel 3 of
`conv2`. `analysis.trace_model` finds such ties in five stages, and the package is best read in the same order:

1. `tracing/` runs the model on the user's input (`example.py`), and records a list of steps. A layer with a rule in
   `prunekit.layers` is one step, such as `conv1`. Any other code gives one step for each ATen operator, such as `relu`.
2. `sizes/` watches the same run, and notes where the model's code uses an integer, as in `x.view(-1, self.width)`.
3. `channels/flow.py` gives every channel a label (`labels.py`), and carries the labels through the steps. `operators/`
   says what each operator does to them. Here label 3 of `conv1` meets label 3 of `bn` and then of `conv2`.
4. `channels/grouping.py` turns the labels that met into units, and the units into groups. Query heads and whole
   experts get further groups, which cut across those.
5. `branches.py` finds the residual blocks if asked to, and `analysis.py` adds the MACs and the layers to score.

The resulting `Graph` (`graph.py`, `parts.py`) is a guess. `prunekit.surgery.proof` tries each group, and locks those
that fail. For `prune_once`, `head_sizes.py` then adds a group for the size of each attention's heads (`attention.py`).

These words have one meaning throughout prunekit:

axis    One width of one layer, such as the output channels of `conv1`, with every tensor dimension that holds it.
port    An argument or a result of a layer, with the dimension in which it carries an axis.
label   An integer that stands for one index of one axis. Labels that must be removed together are *coupled*.
root    The smallest label of a coupled set, which names that set.
unit    A coupled set that some layer produces, and so the least that can be removed: a channel, or a whole head.
group   The units that touch the same axes. Its *width* is how many it has. A *locked* group cannot lose any. An *exact*
        group gives the same outputs whether a unit is removed or its weights are zeroed.
"""
