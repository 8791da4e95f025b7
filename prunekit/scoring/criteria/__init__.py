"""The criteria that `score=` names. `criterion.py` has the interface, and shows how to add one.

Every file here is imported with the package, so that its criteria register themselves.
"""

from ...runtime import import_submodules

import_submodules(__name__)
