"""Runs of several label columns: one dataset, one split, and a pipeline per label."""
