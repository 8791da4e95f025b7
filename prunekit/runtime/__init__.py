"""What prunekit needs from torch and from the operating system. Nothing here knows about pruning.

Read `modules` and `tensors` first: every part uses their helpers, which are re-exported below. `wrappers` comes next.
It unwraps a compiled or distributed model, with `compiling`, `distributed` and `ranks`. Each other file stands alone.
"""

from .extras import import_submodules, require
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
from .tables import html_table, table
from .tensors import as_scalar, floats_in, map_floats, map_leaves, map_tensors, named_tensors, take, tensors_in, widened
