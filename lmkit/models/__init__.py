"""Models and their presets. The presets and configs import no torch, so that `--help` answers at once."""
