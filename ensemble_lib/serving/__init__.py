"""A fitted model in use: single records and tables, without a job."""
