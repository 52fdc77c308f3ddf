"""`lmkit-plugin check`: what must hold for any task, model and criterion, tried on a training's own data."""
