"""Apply the user's GPU, TPU and CPU thread settings to TensorFlow.

A TF1 session gets the GPU and thread settings as a `ConfigProto`, and eager TensorFlow gets them
through `tf.config`.
"""

import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import tensorflow as tf

from sedna_like.errors import InputError, printable
from sedna_like.settings.backend import BackendSettings

logger = logging.getLogger(__name__)

SESSION_MEMORY_FRACTION = 0.7


def session_config(settings: BackendSettings) -> Any:
    """Return a TF1 session's `ConfigProto`, with the GPU and thread options in `settings`.

    Log a warning if `use_cuda` is set but TensorFlow finds no GPU.
    """
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        log_device_placement=settings.log_device_placement,
        intra_op_parallelism_threads=settings.intra_op_threads,
        inter_op_parallelism_threads=settings.inter_op_threads,
        # Otherwise the process's first session decides for all.
        use_per_session_threads=settings.inter_op_threads is not None,
    )
    has_gpu = bool(tf.config.list_physical_devices("GPU"))
    if settings.use_cuda and not has_gpu:
        logger.warning("use_cuda is set, but TensorFlow sees no GPU. Running on the CPU.")
    if settings.use_cuda is False:
        config.device_count["GPU"] = 0
    elif settings.use_cuda or has_gpu or settings.memory_fraction:
        config.gpu_options.allow_growth = True
        fraction = settings.memory_fraction or SESSION_MEMORY_FRACTION
        config.gpu_options.per_process_gpu_memory_fraction = fraction
    _log_device(has_gpu and settings.use_cuda is not False)
    return config


def configure_eager(settings: BackendSettings) -> None:
    """Apply the GPU and CPU thread options in `settings` to TensorFlow's eager mode.

    They take effect for the whole process.
    """
    tf.config.set_soft_device_placement(True)
    if settings.log_device_placement:
        tf.debugging.set_log_device_placement(True)
    if settings.intra_op_threads:
        with _unless_too_late("intra_op_threads"):
            tf.config.threading.set_intra_op_parallelism_threads(settings.intra_op_threads)
    if settings.inter_op_threads:
        with _unless_too_late("inter_op_threads"):
            tf.config.threading.set_inter_op_parallelism_threads(settings.inter_op_threads)
    if gpus := tf.config.list_physical_devices("GPU"):
        with _unless_too_late("The use of the GPU"):
            _configure_gpus(gpus, settings)
    _log_device(bool(gpus) and settings.use_cuda is not False)


def tpu_strategy(tpu: str) -> Any:
    """Connect to a TPU and return its `TPUStrategy`, or warn and return None."""
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError, ImportError) as error:
        warn_of_no_tpu(tpu, str(error).strip().partition("\n")[0])
        return None


def warn_of_no_tpu(tpu: str, cause: str) -> None:
    logger.warning("Running on the CPU, not on the TPU %r: %s", tpu, printable(cause, 200))


@cache
def _log_device(is_gpu: bool) -> None:
    """Log once whether TensorFlow runs on the GPU or on the CPU.

    TensorFlow's own log would say so, but the `sedna-like` commands hide it.
    """
    logger.info("TensorFlow runs on the %s.", "GPU" if is_gpu else "CPU")


def _configure_gpus(gpus: list[Any], settings: BackendSettings) -> None:
    if settings.use_cuda is False:
        tf.config.set_visible_devices([], "GPU")
    elif settings.memory_fraction:
        # tf.config has no fraction, and takes either growth or a limit in megabytes.
        limit = int(settings.memory_fraction * _gpu_megabytes())
        for gpu in gpus:
            tf.config.set_logical_device_configuration(
                gpu, [tf.config.LogicalDeviceConfiguration(memory_limit=limit)]
            )
    else:
        for gpu in gpus:
            if tf.config.get_logical_device_configuration(gpu) is None:
                tf.config.experimental.set_memory_growth(gpu, True)


def _gpu_megabytes() -> int:
    """Return the memory of the machine's smallest GPU in megabytes, as nvidia-smi reports it."""
    # The smallest is used, since nvidia-smi may number the GPUs differently from TensorFlow.
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return min(map(int, subprocess.check_output(query, text=True, timeout=30).split()))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise InputError(
            f"memory_fraction needs the GPU's size, but nvidia-smi did not give it ({error}). "
            "Install it, or leave memory_fraction out."
        ) from error


@contextmanager
def _unless_too_late(setting: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        logger.warning(
            "%s cannot be set, because TensorFlow has already run in this process. "
            "Make the backend before any model or tensor.",
            setting,
        )
