"""Three clinics train one network to find lesions in made-up scans."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from sedna_like import TorchEstimator, metrics, simulate
from sedna_like.data import load


class Lesions(TorchEstimator):
    def build(self):
        model = nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 2, 1))
        # Images are loaded with their channels last, and Conv2d takes them first.
        model.register_forward_pre_hook(lambda _, x: x[0].movedim(-1, 1).repeat(1, 1, 1, 1))
        return model

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)

    def metrics(self, output, target):
        return {"dice": metrics.dice(target, output, class_axis=1)}


def made_up_scans(folder, count, radius, random):
    """Write noisy scans with a bright disc, and masks in which the disc is white, and load them."""
    for number in range(count):
        lesion = np.hypot(*(np.indices((64, 64)) - random.uniform(12, 52, (2, 1, 1)))) < radius
        scan = random.normal(80 + 70 * lesion, 40).clip(0, 255)
        for kind, pixels in (("images", scan), ("masks", 255 * lesion)):
            Path(folder, kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(pixels)).save(f"{folder}/{kind}/{number}.png")
    return load(folder, image_size=(32, 32), channels=1, pixel_range=(-1, 1))


if __name__ == "__main__":
    random, train, valid = np.random.default_rng(0), {}, {}
    for clinic, radius in {"north": 6, "south": 10, "west": 16}.items():
        train[clinic] = made_up_scans(f"data/{clinic}/train", 40, radius, random)
        valid[clinic] = made_up_scans(f"data/{clinic}/valid", 10, radius, random)
    settings = {"epochs": 3, "batch_size": 8, "learning_rate": 0.02}
    last = simulate(Lesions, train, valid, job="lesions", rounds=5, hyperparameters=settings)
    # dice/1 is that of the lesions. Plain dice is the mean of theirs and the background's.
    for clinic, own in last.site_eval_metrics.items():
        print(f"Dice at {clinic}: {own['dice/1']:.3f}")
    print(f"Pooled Dice: {last.eval_metrics['dice/1']:.3f}")
