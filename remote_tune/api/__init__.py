"""What users call: sessions, and the ways to find a device for one."""
