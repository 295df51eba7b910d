import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def give_memory_back():
    """Other test processes share the card."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
