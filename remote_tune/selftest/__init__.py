"""A few minutes of checks on a user's own hardware, in a file fit to send us."""
