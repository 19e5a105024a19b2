"""The parts of `python -m experiments.latent_cot`."""
