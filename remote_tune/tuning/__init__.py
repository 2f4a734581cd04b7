"""A job: its tasks, their test data, the builders and the tracker's client."""
