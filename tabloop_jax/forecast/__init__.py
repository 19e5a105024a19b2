"""Time-series forecasting with the in-context blocks, trained on the series itself."""
