"""One file a layer family: its channel axes and the size attributes that follow them."""

from ...runtime import import_submodules
from .conv import KIND, is_depthwise, looks_depthwise
from .layer import SIZE_PREFIX, Layer, LayerAxis, Span, has_further_tensors, is_custom_mixer, layers_of, spread
from .rule import At, Axis, is_built_in, rule_for
from .storage import Storage, owner_path, refresh, renormalised_weights

import_submodules(__name__)
