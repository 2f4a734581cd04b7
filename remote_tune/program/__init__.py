"""What a board runs: a Program, a trial of it, its launch geometry and its memory."""
