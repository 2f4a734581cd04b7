"""What was measured: the store, and what earlier jobs can tell a new one."""
