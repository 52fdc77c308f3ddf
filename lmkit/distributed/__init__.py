"""Devices, and training on several ranks. The modules `job`, `launcher` and `stop_request` do not import torch."""
