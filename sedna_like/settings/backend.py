"""The settings of a training backend (Keras, PyTorch and so on). Each is also a worker's flag."""

from dataclasses import dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any

from sedna_like.errors import InputError
from sedna_like.settings.checks import check_count

MAX_THREADS = 1_024


@dataclass(frozen=True, kw_only=True)
class BackendSettings:
    """The settings for a model's starting weights and the hardware on which it runs.

    Each is a keyword of backends and of `EdgeWorker`.
    """

    fine_tune_from: str | Path | None = None
    """The saved model whose weights training starts from, as a path or an s3:// URL. Give a Keras
    file, a TensorFlow checkpoint, or a .safetensors or .pt file. Or give STORE/JOB[@ROUND] for a
    round of a job in its checkpoint store, or MODELS/NAME[@VERSION] for a model in a model
    store."""
    use_cuda: bool | None = None
    """Whether to run on a GPU. By default, a GPU is used if the framework finds one."""
    memory_fraction: float | None = None
    """The fraction of each GPU's memory that the process may use. By default, a TensorFlow session
    is limited to 0.7, and other models have no limit."""
    intra_op_threads: int | None = None
    """How many CPU threads one tensor operation may use. By default, one for each core."""
    inter_op_threads: int | None = None
    """How many tensor operations may run at the same time. By default, one for each core."""
    log_device_placement: bool = False
    """Log the device on which each operation runs."""
    tpu: str | None = None
    """The TPU to run on: local for one attached to this machine, or grpc://HOST:PORT."""

    def __post_init__(self) -> None:
        for name in ("intra_op_threads", "inter_op_threads"):
            if (threads := getattr(self, name)) is not None:
                check_count(threads, name, 1, MAX_THREADS)
        fraction = self.memory_fraction
        if fraction is not None and not (isinstance(fraction, Real) and 0 < fraction <= 1):
            raise InputError(f"memory_fraction is {fraction!r}. Give a number above 0, up to 1.")
        if self.use_cuda not in (None, True, False):
            raise InputError(f"use_cuda is {self.use_cuda!r}. Give True, False or None.")
        if self.tpu not in (None, "local") and not str(self.tpu).startswith("grpc://"):
            raise InputError(
                f"tpu is {self.tpu!r}. Give 'local' or grpc://HOST:PORT. Looking up a name would "
                "query the cloud's metadata server; for that, make the TPUStrategy yourself and "
                "pass it to the backend as strategy."
            )
        if self.fine_tune_from == "":
            raise InputError("fine_tune_from is empty. Name a stored model, or leave it out.")


def chosen_settings(settings: BackendSettings) -> dict[str, Any]:
    """Return the backend settings that differ from their defaults, by name."""
    return {
        field.name: getattr(settings, field.name)
        for field in fields(BackendSettings)
        if getattr(settings, field.name) != field.default
    }
