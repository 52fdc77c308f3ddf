"""lmkit beside its peers, through their real commands. Run `python -m benchmarks`."""
