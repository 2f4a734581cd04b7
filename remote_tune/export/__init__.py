"""Programs, and the server, as files to carry to a board."""
