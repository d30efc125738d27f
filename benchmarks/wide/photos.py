"""A round on JPEG files beside an epoch from each framework's own loader.

Only the epochs are timed, after one on other files that warms each side up. The first epoch and a
later one are given apart, since sedna_like keeps the resized pixels of large photos.
"""

import json
from pathlib import Path

import numpy as np
from _networks import KERAS, TORCH
from _programs import SCALE, folder, run
from PIL import Image

SETS = {"small": (int(1000 * SCALE), (224, 224)), "large": (int(128 * SCALE), (2048, 1536))}
OURS = """
from sedna_like.backend import {0}
from sedna_like.data import load
backend = {0}(Net)
def ours(name):
    x, y = load(name)
    backend.train((x, (y == "a").astype(int)), batch_size=32)
"""
FRAMEWORKS = {
    "a two-worker `DataLoader`": f"""{TORCH}{OURS.format("TorchBackend")}
import numpy, pathlib, PIL.Image
class Folder(list):
    def __getitem__(self, index):
        path = super().__getitem__(index)
        image = PIL.Image.open(path).convert("RGB").resize((224, 224), PIL.Image.BILINEAR)
        return torch.from_numpy(numpy.array(image)) / 255, int(path.parent.name == "a")
model = Net().build()
optimizer = torch.optim.Adam(model.parameters())
def peer(name):
    files = Folder(pathlib.Path(name).glob("*/*"))
    for x, y in torch.utils.data.DataLoader(files, 32, shuffle=True, num_workers=2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
""",
    "Keras's loader": f"""{KERAS}{OURS.format("KerasBackend")}
model = Net().build()
def peer(name):
    data = keras.utils.image_dataset_from_directory(name, image_size=(224, 224), verbose=False)
    model.fit(data.map(lambda x, y: (x / 255, y)), verbose=0, shuffle=False)
""",
}
TIMING = """
import json, timeit
ours("warm"), peer("warm")
epochs = [(side, name) for name in ("small", "large", "large") for side in (ours, peer)]
seconds = [timeit.timeit(lambda: side(name), number=1) for side, name in epochs]
open("seconds", "w").write(json.dumps(seconds))
"""


def write_photos(path, count, size):
    """Write smooth pictures with some grain. A comment makes each file differ from the others."""
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(20, 235, (24, 32, 3), np.uint8)).resize(size)
    picture = Image.fromarray(smooth + random.integers(0, 12, (*size[::-1], 1), np.uint8) // 2)
    for number in range(count):
        (place := path / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture.save(place / f"{number}.jpg", quality=90, comment=str(number))


def cases():
    with folder() as place:
        for name, (count, size) in (SETS | {"warm": (40, (224, 224))}).items():
            write_photos(Path(place, name), count, size)
        small, large = ("{:,} of {}x{}".format(count, *size) for count, size in SETS.values())
        for peer, program in FRAMEWORKS.items():
            run(program + TIMING, place)
            seconds = json.loads(Path(place, "seconds").read_text())
            yield f"Photos, beside {peer}", small, *seconds[:2], "s"
            yield f"Photos, first epoch, beside {peer}", large, *seconds[2:4], "s"
            yield f"Photos, later epoch, beside {peer}", large, *seconds[4:], "s"
