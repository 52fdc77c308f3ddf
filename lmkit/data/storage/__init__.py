"""The data folder on disk: reading and writing its arrays of ids and its manifest."""
