"""A rule is a function that lists a layer's channel axes, with the tensors and size attributes that shrink with each.

Read `rule` for how one is declared, and `linear` for an example. `layer` applies the rules to a model, and the graph
starts from its result. `storage` finds the tensors behind a weight. Each other file holds the rules of one family of
layers, and a new file here is imported by itself.
"""

from ...runtime import import_submodules
from .conv import KIND, is_depthwise, looks_depthwise
from .layer import SIZE_PREFIX, Layer, LayerAxis, Span, has_further_tensors, is_custom_mixer, layers_of, spread
from .rule import At, Axis, is_built_in, rule_for
from .storage import Storage, is_parametrized, owner_path, refresh, renormalised_weights

import_submodules(__name__)
