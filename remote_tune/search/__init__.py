"""Ask and tell over any space of numbered choices. No I/O, and no TVM."""
