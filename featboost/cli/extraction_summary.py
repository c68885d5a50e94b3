"""Prints the result of an extraction, without importing the model or the report."""

from typing import TYPE_CHECKING

from featboost.cli.terminal import print_message, print_notes
from featboost.errors import format_count
from featboost.samples import Samples
from featboost.samples.labels import is_synthetic

if TYPE_CHECKING:
    from featboost.extraction import ExtractionResult

SYNTHETIC_NOTICE = (
    "SYNTHETIC images: this shows how featboost works, and says nothing of real tissue."
)


def show_extraction(extraction: ExtractionResult) -> None:
    store, seconds = extraction.store, extraction.seconds["embedding"]
    samples, card = store.samples, store.card
    if is_synthetic(samples):
        print_message(SYNTHETIC_NOTICE, "yellow")
    rows = f"{len(store):,} {_describe_rows(samples)}"
    print_message(f"{store.path}: {rows} × {card.network.n_features:,} features", "bold")
    embedded = f"Embedded {extraction.embedded:,}"
    if extraction.embedded:
        embedded += (
            f" in {seconds:.1f} s ({extraction.embedded / seconds:,.0f} a second; "
            f"{card.network.backbone}, {card.precision}, {extraction.device}, "
            f"{extraction.threads} threads)"
        )
    reused_count = len(store) - extraction.embedded
    print_message(f"{embedded}, reused {reused_count:,}, dropped {extraction.dropped:,}.")
    if samples.is_searched and not samples.is_tile.any():
        distinct_count = len(set(store.duplicate_groups))
        print_message(f"With near-duplicates grouped, {distinct_count:,} are distinct.")
    if store.skipped:
        skipped = format_count(len(store.skipped), "unreadable file")
        print_notes([f"Skipped {skipped}; see `featboost info`."])
    print_notes(extraction.notes)


def _describe_rows(samples: Samples) -> str:
    if samples.is_slice.all():
        return f"slices of {format_count(len(samples.file_starts), 'volume')}"
    if (samples.coords[:, 1] >= 0).all():
        return f"tiles of {format_count(len(samples.file_starts), 'slide')}"
    return "images"
