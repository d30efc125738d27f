"""FedProx: Li et al., "Federated Optimization in Heterogeneous Networks", MLSys 2020."""

from dataclasses import dataclass

from sedna_like.strategies.fedavg import FedAvg
from sedna_like.strategies.strategy import check_parameter


@dataclass(frozen=True, kw_only=True)
class FedProx(FedAvg):
    """FedAvg, with each worker adding (mu / 2) * |w - w_global|^2 to its loss."""

    mu: float = 0.01
    """How strongly a worker is held near the global model. Its `train` gets it as `proximal_mu`."""

    def __post_init__(self) -> None:
        check_parameter(self, "mu")

    def hyperparameters(self) -> dict[str, object]:
        return {"proximal_mu": float(self.mu)}
