"""One file a family of criteria. Each gives a group's units scores that are comparable across groups."""

from ...runtime import import_submodules

import_submodules(__name__)
