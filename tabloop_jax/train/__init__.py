"""Pretraining. `trainer.train(config, workdir)` is the entry point; docs/training.md the guide."""
