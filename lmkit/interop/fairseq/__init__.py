"""fairseq's checkpoints, and in `adapter/` its plugins."""
