"""Attention on packed sequences: the plain version, and the fast ones for CPUs and GPUs."""
