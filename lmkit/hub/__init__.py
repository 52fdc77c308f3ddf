"""Using a trained model from Python: `lmkit.load`, and generation."""
