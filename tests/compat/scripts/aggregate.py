from sedna_like.compat.common.config import Context
from sedna_like.compat.service.server import AggregationServer

AggregationServer(
    aggregation=Context.get_parameters("aggregation_algorithm", "FedAvg"),
    exit_round=int(Context.get_parameters("exit_round", 3)),
    ws_size=20 * 1024 * 1024,
    participants_count=int(Context.get_parameters("participants_count", 1)),
).start()
