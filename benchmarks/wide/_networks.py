"""One small convolutional network, for each framework."""

KERAS = """
import keras
from sedna_like import KerasEstimator
class Net(KerasEstimator):
    def build(self):
        layers = keras.layers
        first = keras.Input((224, 224, 3)), layers.Conv2D(8, 4, 4, activation="relu")
        last = layers.GlobalAveragePooling2D(), layers.Dense(2, "softmax")
        model = keras.Sequential([*first, *last])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model
"""
LAYERS = """
import torch
from torch import nn
class Layers(nn.Sequential):
    def __init__(self):
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), *pooling, nn.Linear(8, 2))
    def forward(self, x):
        return super().forward(x.movedim(-1, 1))
"""
TORCH = f"""{LAYERS}
from sedna_like import TorchEstimator
class Net(TorchEstimator):
    def build(self):
        return Layers()
    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)
"""
