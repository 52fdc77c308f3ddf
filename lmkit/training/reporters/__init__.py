"""Where a run's figures go. No module here imports torch."""
