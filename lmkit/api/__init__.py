"""The work behind `lmkit.preprocess`, `train`, `validate`, `predict` and `convert`, and behind their commands.

A Python function turns its keyword arguments into a `Request`, and a command turns its flags into one. Both then call
the same `run_*` function. Importing a module of this package does not import torch.
"""
