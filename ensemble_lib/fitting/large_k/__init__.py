"""The fit for a large k: k-means on parts of the space, run as tasks and joined by merges."""
