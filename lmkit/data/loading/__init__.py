"""Loading groups samples into batches, and prepares the batches ahead of their use."""
