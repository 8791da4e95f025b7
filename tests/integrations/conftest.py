import gc

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """The trainers call gc.collect() again and again, and each call would walk all that the libraries imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
