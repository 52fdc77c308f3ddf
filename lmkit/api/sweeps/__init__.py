"""Reports on many runs: finding them, grouping those that differ only in their seed, and the table of their results."""
