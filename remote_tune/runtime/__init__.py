"""The C that runs a Program, in the worker and in exports alike, and its cross-build."""
