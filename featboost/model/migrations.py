"""Reading model files of earlier format versions. They predict exactly as they did.

Version 1 had no provenance, instance detector or aggregator. Version 2 implied the aggregator by
its member's name, and had other field names.
"""

from collections.abc import Mapping

_RENAMED_FIELDS = {
    "familiarity.npz": {"faintest": "max_attenuation"},
    "tile-familiarity.npz": {"faintest": "max_attenuation"},
    "summary.npz": {"centre": "mean", "words": "codewords"},
}


def migrate_header(header: dict[str, object]) -> dict[str, object]:
    """Return the decoded model.json of any version with the keys of the current one."""
    if header["format_version"] not in (1, 2):
        return header
    card, parts = header["card"], header.get("parts", ["familiarity.npz"])
    assert isinstance(card, dict)
    assert isinstance(parts, list)
    if "summary.npz" in parts:
        aggregator = "summary"
    elif "attention.npz" in parts:
        aggregator = "attention"
    else:
        aggregator = "mean" if card["trained_on"] in ("slides", "patients") else "identity"
    return header | {"aggregator": aggregator, "parts": parts, "min_bag_size": 1}


def migrate_fields[T](member_name: str, fields: Mapping[str, T]) -> dict[str, T]:
    """Return the arrays of the archive member `member_name` under their current names."""
    new_names = _RENAMED_FIELDS.get(member_name, {})
    return {new_names.get(name, name): value for name, value in fields.items()}
