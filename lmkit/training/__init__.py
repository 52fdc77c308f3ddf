"""The trainer, its checkpoints and its logs. Nothing here names a task or a model."""
