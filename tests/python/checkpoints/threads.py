import contextlib

import torch


@contextlib.contextmanager
def one_thread():
    """On tensors this small torch's threads mostly wait for each other, which is slow on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
