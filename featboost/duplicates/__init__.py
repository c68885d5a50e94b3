"""Near-duplicate detection: which images are transformed copies of one source image."""

from featboost.duplicates.finder import find_duplicates

__all__ = ["find_duplicates"]
