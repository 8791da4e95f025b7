"""What each family of operators between layers does to channel labels, one file a family.

These rules may be hopeful: the proof locks whatever they get wrong.
"""

from ...runtime import import_submodules
from .elementwise import is_elementwise, is_repeated, joined
from .norms import NORMS, without_statistics
from .reductions import STATISTICS, UNMOVED_BY_ZEROS, statistic_site
from .rule import Operand, Operation, Product, apply_rule
from .views import constrain_view

import_submodules(__name__)
