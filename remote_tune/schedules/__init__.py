"""How to compute: templates, each with its bounded space. They load without TVM."""
