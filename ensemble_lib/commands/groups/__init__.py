"""`group_by`: one fit, refit or prediction for each group of rows, in one job."""
