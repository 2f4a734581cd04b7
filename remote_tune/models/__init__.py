"""Networks in: from a model file to one Program."""
