"""Choosing which of a model's layers go to int8. The makers' own quantisers write the files."""
