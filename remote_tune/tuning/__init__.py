"""The job: search, build and measure, overlapped; and the records."""
