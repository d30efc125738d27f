"""Work out which stored model a backend's settings and a call's arguments mean."""

from dataclasses import dataclass
from pathlib import Path

from sedna_like.backend import model_files


@dataclass(frozen=True)
class Locator:
    folder: str | Path | None
    file_name: str
    fine_tune_from: str | Path | None

    def target(self, model_url: str | Path, model_name: str | None = None) -> str:
        """Return where to save."""
        if model_url and not model_name and not model_files.is_folder(str(model_url)):
            return str(model_url)
        return model_files.joined(model_url or self.folder or "", model_name or self.file_name)

    def source(self, model_url: str | Path = "", model_name: str | None = None) -> str:
        """Return where to load from."""
        if not model_url and not model_name and self.fine_tune_from:
            model_url = self.fine_tune_from
        target = self.target(model_url, model_name)
        # A folder may be the model itself: a job, or TensorFlow's checkpoints.
        is_itself = model_url and not model_name and not model_files.exists(target)
        return str(model_url) if is_itself else target
