"""Reporters, which print a run's metrics or send them to a service. No module here imports torch."""
