"""The server, or one site, of XGBoost's own federated mode, with its defaults."""

import sys

import numpy as np
import xgboost
from xgboost.federated import run_federated_server

if __name__ == "__main__":
    role, address, sites, *rest = sys.argv[1:]
    if role == "server":
        run_federated_server(int(sites), int(address.rpartition(":")[2]))
    else:
        rank, file, trees = rest
        data = dict(np.load(file))
        with xgboost.collective.CommunicatorContext(
            dmlc_communicator="federated",
            federated_server_address=address,
            federated_world_size=int(sites),
            federated_rank=int(rank),
        ):
            rows = xgboost.DMatrix(data["x"], data["y"], nthread=1)
            xgboost.train({"objective": "binary:logistic", "nthread": 1}, rows, int(trees))
