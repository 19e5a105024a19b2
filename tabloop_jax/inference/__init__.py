"""From a real table to predictions. docs/prediction.md is the guide."""
