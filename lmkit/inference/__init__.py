"""Using a trained model: `lmkit.load`, and the predictions of `lmkit-predict`."""
