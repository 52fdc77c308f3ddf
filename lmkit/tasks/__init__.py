"""A task owns its preprocessing, its datasets, and its default model and criterion. It needs no torch."""
