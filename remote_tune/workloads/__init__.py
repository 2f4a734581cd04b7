"""What to compute: shapes, and a NumPy reference in float64."""
