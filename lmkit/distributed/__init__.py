"""Several processes as one run. `job` and `launcher` import no torch."""
