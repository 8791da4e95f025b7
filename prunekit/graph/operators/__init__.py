"""Operator rules: what each ATen operator that runs between layers does to labels.

Start with `rule`, which has the interface and the registry. Every other file holds one family of operators, and is
imported with the package. A rule may be optimistic, because the proof locks whatever it gets wrong.
"""

from ...runtime import import_submodules
from .elementwise import broadcast_operands, is_elementwise, is_repeated, joined
from .norms import NORMS, without_statistics
from .reductions import STATISTICS, SUM_LIKE
from .rule import Operand, Operation, Product, apply_rule, statistic_site
from .views import constrain_view

import_submodules(__name__)
