"""Clusters that are too rare for the sample, found among the outliers of all rows."""
