"""The limits of the hyperparameters that the ready-made estimators take."""

from typing import Any

from sedna_like.backend.estimator import Hyperparameters


def check_training(epochs: Any, batch_size: Any, learning_rate: Any, proximal_mu: Any) -> None:
    Hyperparameters(
        epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, proximal_mu=proximal_mu
    )
