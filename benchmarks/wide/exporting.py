"""`export` beside each framework's own converter, as whole processes. Ours checks the result."""

from pathlib import Path

import numpy as np
from _networks import KERAS, LAYERS, TORCH
from _programs import command, compared, folder, run

TO_ONNX = f"""{LAYERS}
model = Layers().eval()
model.load_state_dict(torch.load("m.pt"))
x, shapes = torch.zeros(2, 224, 224, 3), [{{0: "rows"}}]
torch.onnx.export(model, (x,), "m.onnx", dynamic_shapes=shapes, verbose=False)
"""
TO_LITERT = """
import keras, tensorflow
converter = tensorflow.lite.TFLiteConverter.from_keras_model(keras.saving.load_model("m.keras"))
open("m.tflite", "wb").write(converter.convert())
"""
EXPORT_LITERT = """
from sedna_like.models import export
export(model="m.keras", name="litert", format="litert")
"""
SAVE_TORCH = "from torch_net import *; torch.save(Net().build().state_dict(), 'm.pt')"


def cases():
    with folder() as place:
        Path(place, "torch_net.py").write_text(TORCH)
        np.savez(Path(place, "x.npz"), x=np.random.default_rng(0).random((8, 224, 224, 3), "f"))
        run(SAVE_TORCH, place)
        run(KERAS + "Net().build().save('m.keras')", place)
        flags = "--model m.pt --estimator torch_net.py:Net --name onnx --format onnx --data x.npz"
        name, size = "`export`, beside `torch.onnx.export`", "A small CNN"
        yield from compared(name, size, command(f"export {flags}"), TO_ONNX, place)
        name = "`models.export`, beside `TFLiteConverter`"
        yield from compared(name, size, EXPORT_LITERT, TO_LITERT, place)
