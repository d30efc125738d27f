"""The program on the watch: `watch.py ADDRESS RECORDINGS`. It never imports TensorFlow."""

import sys

import numpy as np

from sedna_like.incremental import HardExamples
from sedna_like.inference import ConfidenceMiner, JointInference, LiveModel

cloud, recordings = sys.argv[1], np.load(sys.argv[2])
x, y = recordings["x"], recordings["y"]

with (
    LiveModel("small-litert@production", cloud=cloud, cache_dir="watch/cache") as model,
    HardExamples("watch/hard.db") as kept,
):
    miner = ConfidenceMiner.for_budget(model.predict(x), share=0.3)
    with JointInference(model, cloud=cloud, miner=miner, timeout=5, on_hard=kept.add) as joint:
        results = [joint.predict(window[np.newaxis]) for window in x]
    classes = np.array(model.schema.classes)
    alone = np.mean(classes[model.predict(x).argmax(axis=1)] == y)
    together = np.mean(classes[[result.output.argmax() for result in results]] == y)
    sent = np.mean([result.source == "cloud" for result in results])
    print(
        f"{sys.argv[2]}: {model.version} is {alone:.0%} right alone, "
        f"and {together:.0%} with {sent:.0%} sent to the cloud."
    )
