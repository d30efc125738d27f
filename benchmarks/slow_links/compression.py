"""What each compression saves and costs: bytes, accuracy over paired seeds, and CPU time.

PYTHONPATH=. python benchmarks/slow_links/compression.py [codec_speed] [demo] [fashion_mnist]
"""

import logging
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.request import ProxyHandler, build_opener

import fashion
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from sedna_like import Checkpoint, simulate
from sedna_like.cli.output import print_table
from sedna_like.data import partition_evenly
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import Packing, allocate
from sedna_like.weights.strong import StrongCodec
from tests.support.waiting import free_address


def codec_speed() -> None:
    """On the change that real training makes to a model of 4 MB."""
    weights, rows = fashion.first_weights(fashion.Wide.hidden), []
    packing = Packing(Layout.of(weights))
    base = packing.pack(weights).data
    fashion.descend(weights, *fashion.load("t10k"), steps=20, seed=0)
    trained, out = packing.pack(weights), allocate(packing.size)

    def speed(function: Callable[..., object], *arguments: object) -> str:
        began = time.thread_time()
        for _ in range(50):
            function(*arguments)
        return f"{50 * packing.size / 1e6 / (time.thread_time() - began):.0f}"

    for step in (1, 4):
        codec = StrongCodec(packing, step)
        stream = codec.encode(trained, base, 0).data
        speeds = (
            speed(codec.encode, trained, base, 0),
            speed(codec.decode_download, stream, base, out),
        )
        rows.append((str(step), *speeds))
    print_table(("Step", "Encoding, MB/s of CPU", "Decoding"), rows)


def traffic_and_result(estimator: Any, sites: Any, valid: Any, **settings: Any):
    """Return the bytes of weights that travel after the first model, and the last round."""
    address, counted = free_address(), []

    def count(checkpoint: Checkpoint) -> None:
        if checkpoint.round == settings["rounds"]:
            page = build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read().decode()
            families = text_string_to_metric_families(page)
            names = "sedna_like_sent_bytes", "sedna_like_received_bytes"
            counted.extend(each.samples[0].value for each in families if each.name in names)

    with tempfile.TemporaryDirectory() as store:
        settings |= {"store": store, "metrics_listen": address, "after_round": count}
        last = simulate(estimator, sites, valid, job="bench", **settings)
    # One site uploads the first model, and the others download it.
    return sum(counted) - len(sites) * sum(tensor.nbytes for tensor in last.weights), last


def compare(title: str, seeds: int, kinds: Mapping[str, dict], run: Callable[..., tuple]) -> None:
    """Pair each kind's runs with those of the first, which have the same seeds."""
    rows, plain = [], None
    for name, settings in kinds.items():
        runs = np.array([run(seed=seed, **settings) for seed in range(seeds)])
        plain = runs if plain is None else plain
        size, accuracy = runs.mean(axis=0)
        gains = runs[:, 1] - plain[:, 1]
        gain = f"{gains.mean():+.2f} ± {gains.std(ddof=1) / seeds**0.5:.2f}"
        fewer = f"{plain[:, 0].mean() / size:.1f}x"
        rows.append((name, f"{size:,.0f}", fewer, f"{accuracy:.2f}", gain))
    print_table((title, "Bytes", "Fewer by", "Accuracy, %", "Change ± standard error"), rows)


def demo() -> None:
    from sedna_like.demo import job, model, smartwatch

    sites = {name: smartwatch.windows(subjects) for name, subjects in smartwatch.SITES.items()}
    unseen = smartwatch.windows(smartwatch.UNSEEN_SUBJECTS)
    task = {"rounds": job.ROUNDS, "hyperparameters": {"epochs": job.EPOCHS}}

    def run(**settings: Any) -> tuple[float, float]:
        size, last = traffic_and_result(model.Exercise, sites, unseen, **task, **settings)
        return size, 100 * last.eval_metrics["accuracy"]

    kinds = {str(kind): {"compression": kind} for kind in (None, "float16", "int8", "strong")}
    compare("The demo", 30, kinds, run)


def fashion_mnist() -> None:
    sites, test = partition_evenly(fashion.load("train"), 10), fashion.load("t10k")
    task = {"rounds": 30, "hyperparameters": {"steps": 20}}

    def run(**settings: Any) -> tuple[float, float]:
        # Validation has the last model travel before the bytes are counted.
        size, last = traffic_and_result(_Evaluating, sites, test, **task, **settings)
        return size, fashion.accuracy(last.weights, *test)

    kinds = {f"strong, {k}": {"compression": "strong", "compression_step": k} for k in (1, 4, 8)}
    compare("Fashion-MNIST", 5, {"None": {}} | kinds, run)


class _Evaluating(fashion.Narrow):
    def evaluate(self, data: Any) -> dict[str, float]:
        return {}


if __name__ == "__main__":
    logging.getLogger("sedna_like").setLevel(logging.ERROR)
    by_name = {case.__name__: case for case in (codec_speed, demo, fashion_mnist)}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
