"""Ask the cloud's model, with no model of one's own."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from sedna_like.data import Schema
from sedna_like.inference.link import Answers, CloudLink
from sedna_like.inference.tables import as_array
from sedna_like.settings.checks import check_seconds
from sedna_like.transport.endpoints import Dialer
from sedna_like.weights.layout import Array


class InferenceClient:
    """Sends every row to `sedna-like serve`, and raises if no answer comes.

    It connects on first use, and again after a failure. Many threads may share one.

    Args:
        server: HOST:PORT of the server.
        timeout: Seconds to wait for a sign of progress. A batch may take longer while it moves.
        tls_dir: A folder with ca.crt, tls.crt and tls.key, for mutual TLS.
        insecure: Allow plaintext beyond this machine.
    """

    def __init__(
        self,
        server: str,
        *,
        timeout: float = 60.0,
        tls_dir: str | Path | None = None,
        insecure: bool = False,
    ) -> None:
        check_seconds(timeout, "timeout")
        self._link = CloudLink(Dialer(server, tls_dir, insecure), timeout)
        self._timeout = timeout

    @property
    def schema(self) -> Schema:
        """The served model's columns and classes. The scaling stays with the server.

        It is fetched once. If the server later has other columns or classes, `predict` raises.
        """
        return self._link.schema(self._timeout)

    def predict(self, batch: Any) -> Array:
        """Return the model's output for each row of `batch`, which is as for `JointInference`.

        Raises `UnavailableError` if the server is away, slow or overloaded, and `InputError` if it
        refuses the rows or the certificate.
        """
        return self._ask(batch).output

    def _ask(self, batch: Any) -> Answers:
        rows = as_array(batch, self.schema)
        if not len(rows):
            return Answers(np.empty(0), np.empty(0, np.int64))
        rows, head = self._link.prepared(rows, self.schema, self._timeout)
        return self._link.predict(rows, head, lambda: self._timeout)

    def close(self) -> None:
        """Hang up. Calls that are under way fail."""
        self._link.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
