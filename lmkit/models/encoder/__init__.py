"""The built-in bidirectional model, with its config and presets."""
