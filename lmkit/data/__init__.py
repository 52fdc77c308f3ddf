"""Text in, batches out. Nothing here imports torch."""
