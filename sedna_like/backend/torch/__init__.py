"""The PyTorch backend, which trains, evaluates, saves and loads PyTorch models.

`TorchBackend` and `TorchEstimator` can be imported even where PyTorch is not installed.
"""
