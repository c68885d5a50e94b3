"""Checks of a data set that need no network."""
