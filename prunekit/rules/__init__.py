"""One file a layer family: its channel axes and the size attributes that follow them."""

from ..utils.extras import import_submodules

import_submodules(__name__)
