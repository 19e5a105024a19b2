"""Commands and recipes. Run them from the root of the checkout, with `python -m`."""
