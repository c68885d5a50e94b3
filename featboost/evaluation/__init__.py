"""Splits, cross-validation, scores and their intervals."""
