"""Semi-supervised clustering: a few labelled rows select among the ensemble's results."""
