"""Tasks. A task defines its preprocessing, its datasets, and its default model and criterion, without torch."""
