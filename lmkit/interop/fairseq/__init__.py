"""Reading and writing fairseq's checkpoints."""
