"""The one table of samples: finding them, their labels and ids, and what must stay together."""

from featboost.samples.csv_files import format_csv, write_csv
from featboost.samples.discovery import find_samples
from featboost.samples.leakage_groups import compute_leakage_groups
from featboost.samples.table import Samples, StringArray, make_string_array

__all__ = [
    "Samples",
    "StringArray",
    "compute_leakage_groups",
    "find_samples",
    "format_csv",
    "make_string_array",
    "write_csv",
]
