"""One file a cost: a `Target` for `keep`, and the `Cost` that says what any widths come to."""

from ..utils import import_submodules

import_submodules(__name__)
