"""Scores on real tables."""
