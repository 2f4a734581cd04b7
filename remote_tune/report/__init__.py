"""The records, for people and for other programs: a page, tables, CSV and T4."""
