"""What bench/twin.py writes: published models' shapes, and random weights that route as trained ones do."""
