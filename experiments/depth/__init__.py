"""The parts of `python -m experiments.depth_scaling`."""
