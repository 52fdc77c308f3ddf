"""The built-in causal model, with its config and presets."""
