"""Run an ONNX file, and refuse the inputs that it would misread or that its checks reject."""

import re
from functools import partial
from typing import Any

import numpy as np

from sedna_like.backend.export.named_tensors import from_records
from sedna_like.backend.runtimes import OnnxModel
from sedna_like.backend.structures import as_inputs, signature_name
from sedna_like.data.names import listed
from sedna_like.errors import InputError, cause_of

REFUSAL = "refused: "
"""The start of the name of a node that fails for bad inputs. The rest of it gives the reason."""
_FATAL = 4


class CheckedOnnxModel(OnnxModel):
    """An `OnnxModel` that never rounds or wraps a number to fit an input of whole numbers."""

    def __init__(self, content: bytes, title: str) -> None:
        super().__init__(content, title)
        import onnxruntime

        # A run that fails raises, so it need not also write its error to stderr.
        quiet = onnxruntime.RunOptions()
        quiet.log_severity_level = _FATAL
        self._session.run = partial(self._session.run, run_options=quiet)

    def predict(self, data: Any) -> Any:
        data = from_records(data)
        if isinstance(data, dict) and (unknown := self._unknown_names(data)):
            raise InputError(
                f"The model has no input {listed(unknown)}, only {listed(self._names)}. "
                "Leave it out, or export the model with --data that has it."
            )
        parts = {name: np.asarray(part) for name, part in as_inputs(data, self._names).items()}
        for (name, part), (_, dtype) in zip(parts.items(), self.inputs, strict=True):
            if dtype.kind in "biu" and not np.can_cast(part.dtype, dtype):
                with np.errstate(invalid="ignore"):
                    is_exact = (part.astype(dtype) == part).all()
                if not is_exact:
                    raise InputError(
                        f"The model takes {listed([name])} as {dtype}, which cannot hold all the "
                        "values given. Give whole numbers in its range, or export the model with "
                        "--data of floats."
                    )
        try:
            return super().predict(parts)
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            named = re.search(f"Name:'{REFUSAL}([^']*)'", str(error))
            raise InputError(
                f"The model refuses the batch: {named[1] if named else cause_of(error, 300)}. "
                "Give inputs like those that it was trained on."
            ) from error

    def _unknown_names(self, data: dict[Any, Any]) -> list[str]:
        known = set(map(signature_name, self._names))
        return [str(name) for name in data if signature_name(str(name)) not in known]
