"""TIR to Programs: the only place that knows how TVM lowers and generates code."""
