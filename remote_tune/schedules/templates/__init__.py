"""One file a template. `schedules/registry.py` lists them."""
