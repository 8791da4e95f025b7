"""One file a cost: a `Target` for `keep`, and the `Cost` that says what any widths come to."""

from ..utils.extras import import_submodules

import_submodules(__name__)
