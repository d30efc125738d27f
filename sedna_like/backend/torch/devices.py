"""Choose the device on which PyTorch runs, and seed its random generators."""

import logging
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from sedna_like.settings.backend import BackendSettings

logger = logging.getLogger(__name__)

# The random generators are global to the process, so workers on its threads take turns.
_GENERATORS = threading.RLock()


def configure(settings: BackendSettings) -> str:
    """Apply GPU and thread `settings` to PyTorch, and return its device: "cuda", "mps" or "cpu"."""
    device = "cpu"
    if settings.use_cuda is not False:
        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        device = next(filter(available.get, available), "cpu")
    if settings.use_cuda and device == "cpu":
        logger.warning("use_cuda is set, but PyTorch sees no GPU. Running on the CPU.")
    if settings.tpu:
        logger.warning("tpu has no effect on PyTorch.")
    if settings.memory_fraction and device != "cpu":
        getattr(torch, device).set_per_process_memory_fraction(float(settings.memory_fraction))
    if settings.intra_op_threads:
        torch.set_num_threads(settings.intra_op_threads)
    if settings.inter_op_threads not in (None, torch.get_num_interop_threads()):
        try:
            torch.set_num_interop_threads(settings.inter_op_threads)
        except RuntimeError:
            logger.warning("inter_op_threads has no effect, since PyTorch has already run.")
    if settings.log_device_placement:
        logger.info("PyTorch runs on %s.", device)
    return device


def device_for(module: torch.nn.Module, device: str) -> str:
    """Return `device`, or "cpu" if that is Apple's MPS and `module` has float64, which it lacks."""
    dtypes = {tensor.dtype.to_real() for tensor in (*module.parameters(), *module.buffers())}
    if device == "mps" and torch.float64 in dtypes:
        logger.info("The model has float64, which MPS lacks. Running on the CPU.")
        return "cpu"
    return device


@contextmanager
def seeded(seed: int | None, device: str) -> Iterator[None]:
    """Seed the random generators of PyTorch, NumPy and Python in the block, then restore them.

    Data augmentations may draw from any of the three. A `seed` of None changes nothing.
    """
    if seed is None:
        yield
        return
    gpus = range(0 if device == "cpu" else getattr(torch, device).device_count())
    with _GENERATORS, torch.random.fork_rng(gpus, device_type=device):
        python, numpy = random.getstate(), np.random.get_state()
        # torch.manual_seed would also seed the GPUs that are not used, and takes 100 times as long.
        torch.default_generator.manual_seed(int(seed))
        if gpus:
            torch.manual_seed(int(seed))
        random.seed(int(seed))
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
