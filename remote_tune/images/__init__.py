"""Photos and camera frames, and how they become a model's input."""
