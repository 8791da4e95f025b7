"""What prunekit needs from its surroundings: wrappers, ranks, devices, interrupts and the private parts of torch.

Nothing here knows of pruning. The small helpers for modules and tensors are gathered below.
"""

from .extras import import_submodules, progress, require
from .modules import (
    enclosing_paths,
    find_attribute,
    frozen_parameters,
    full_precision,
    get_attribute,
    is_a,
    is_stock,
    is_torchs,
    join,
    leave_inference_mode,
    own_methods,
    plain_name,
    plain_slots,
    slots,
    stored_tensors,
)
from .tables import Rows, html_table, table
from .tensors import as_scalar, floats_in, map_floats, map_leaves, map_tensors, take, tensors_in, widened
