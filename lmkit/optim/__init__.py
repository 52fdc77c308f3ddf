"""Optimizers and learning-rate schedules. torch is imported only when an optimizer is built.

An optimizer is registered as a callable `(cfg, module) -> torch.optim.Optimizer`.
"""
