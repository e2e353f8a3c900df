"""A model as one SQL query. The modules mirror the encoder, the transformer and the assigner."""
