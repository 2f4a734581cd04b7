"""On the board: stay connected, run Programs in a worker, read sensors. Needs no TVM."""
