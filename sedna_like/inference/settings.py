"""The settings of the cloud's server: each field is a keyword, a flag and a variable."""

from dataclasses import dataclass
from pathlib import Path

from sedna_like.errors import InputError
from sedna_like.settings import Address, check_count, check_name, check_seconds

DEFAULT_CLOUD = "127.0.0.1:7364"
DEFAULT_MODELS = "models"
DEFAULT_POLL_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model: str | None = None
    """A stored model to serve, as NAME@NUMBER. NAME@ALIAS is followed as the alias moves."""
    models: str | Path = DEFAULT_MODELS
    """The model store: a folder, file:// or s3://bucket/prefix."""
    share: tuple[str, ...] = ()
    """The name of a stored model that edges may fetch through this server. May be repeated."""
    listen: str = DEFAULT_CLOUD
    """HOST:PORT on which edges connect."""
    max_batch: int = 64
    """Rows up to which waiting requests are joined in one call. 1 turns batching off."""
    max_queue: int = 128
    """Requests that may wait for the model. Further ones are refused at once."""
    poll_every: float = DEFAULT_POLL_SECONDS
    """Seconds between looks at the alias."""
    job: str | None = None
    """Under TLS, admit only this job's certificates. By default, all that the authority signed."""
    tls_dir: str | Path | None = None
    """A folder with ca.crt, tls.crt and tls.key, for mutual TLS."""
    insecure: bool = False
    """Allow plaintext beyond this machine."""
    metrics_listen: str | None = None
    """HOST:PORT on which to serve Prometheus metrics."""

    def __post_init__(self) -> None:
        Address.parse(self.listen, "listen")
        check_count(self.max_batch, "max_batch", 1, 1_000_000)
        check_count(self.max_queue, "max_queue", 1, 1_000_000)
        check_seconds(self.poll_every, "poll_every")
        if isinstance(self.share, str):
            raise InputError(f"share is {self.share!r}. Give a list of names, even for one.")
        for name in self.share:
            check_name(name, "model")
        if self.metrics_listen is not None:
            Address.parse(self.metrics_listen, "metrics_listen")
