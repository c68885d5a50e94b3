"""Metrics, their confidence intervals and their paired tests."""
