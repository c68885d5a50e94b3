"""`featboost info`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from msgspec import structs

from featboost.errors import format_list
from featboost.samples.schema import describe_schema
from featboost.store import ExtractorCard, FeatureStore
from featboost.system import StrPath

type Properties = list[tuple[str, str]]


def info(file: StrPath) -> dict[str, str]:
    """Describe a store, a model or a recipe.

    Parameters
    ----------
    file : path
        A store, a model file, a run directory (for its model) or a recipe.

    Returns
    -------
    dict
        The rows that `featboost info` prints. A row that repeats has one line for each value.

    Examples
    --------
    >>> featboost.info(featboost.extract("tiles").path)["Labels"]
    'synthetic_benign 30, synthetic_glandular 30, synthetic_solid 30'
    """
    path = Path(file)
    if path.is_dir():
        from featboost.engines.archive import MODEL_FILE

        if (path / MODEL_FILE).is_file():
            path /= MODEL_FILE
    describers = {".featboost": _describe_model, ".toml": _describe_recipe}
    values_by_name = defaultdict(list)
    for name, value in describers.get(path.suffix.lower(), _describe_store)(path):
        values_by_name[name].append(value)
    return {name: "\n".join(values) for name, values in values_by_name.items()}


def _describe_store(path: Path) -> Properties:
    store = FeatureStore(path)
    store.check()
    label_counts = sorted(Counter(store.labels).items())
    split_counts = Counter(store.splits[store.splits != ""]).items()
    duplicate_summary = "not searched for"
    if store.samples.is_searched:
        duplicate_summary = f"{len(set(store.duplicate_groups)):,} distinct images"
    return [
        ("Store", str(path)),
        ("Images", f"{len(store):,} from {store.samples.root}"),
        ("Labels", _format_counts(label_counts)),
        ("Given groups", f"{len(set(store.groups) - {''}):,}"),
        ("Other columns", format_list(store.samples.columns, 30) or "none"),
        ("Near-duplicates", duplicate_summary),
        ("Given split", _format_counts(split_counts) or "none"),
        *describe_schema(store.samples.schema),
        *_describe_extractor(store.card),
        *(("Skipped", reason) for reason in store.skipped.values()),
        _describe_versions(store.versions),
    ]


def _format_counts(counts: Iterable[tuple[str, int]]) -> str:
    return format_list((f"{name or '(none)'} {count:,}" for name, count in counts), 30)


def _describe_model(path: Path) -> Properties:
    from featboost.model import load_model
    from featboost.model.multi_label import MultiLabelModel
    from featboost.samples.label_columns import format_label_columns

    model = load_model(path)
    card = model.card
    properties = [("Model", str(path)), ("Target", card.target)]
    head = card.head
    schema = card.training_schema
    if isinstance(model, MultiLabelModel):
        schema = structs.replace(schema, label_column=format_label_columns(model.labels))
        for name, label_model in model.labels.items():
            properties.append(
                (f"Label {name}", format_list(label_model.classes, 30) or card.target)
            )
    elif card.classes:
        properties.append(("Classes", format_list(card.classes, 30)))
        head += f", temperature {card.temperature:.2f}"
    properties += describe_schema(schema)
    if card.takes_bags:
        properties.append(("Bags", model.summary.kind if model.summary else "pooled"))
    properties.append(("Head", head))
    if model.classes and card.threshold is not None:
        rule = f"{card.positive} from a probability of {card.threshold:.4g} ({card.threshold_rule})"
        properties.append(("Threshold", rule))
    unit = f"synthetic {card.trained_on}" if card.synthetic else card.trained_on
    properties.append(("Fitted on", f"{card.n_images:,} {unit}"))
    properties.append(("Predicts from", "images and stores" if model.graphs else "stores only"))
    for extractor in card.extractors:
        properties += _describe_extractor(extractor)
    return [*properties, _describe_versions(card.versions)]


def _describe_recipe(path: Path) -> Properties:
    import msgspec

    from featboost.recipes import read_recipe

    properties = []
    for section, values in msgspec.to_builtins(read_recipe(path)).items():
        pairs = values.items() if isinstance(values, dict) else [("", values)]
        properties += [
            (f"{section}.{key}".strip("."), str(value))
            for key, value in pairs
            if value or value == 0
        ]
    return properties


def _describe_extractor(card: ExtractorCard) -> Properties:
    network, pixels = card.network, card.pixels
    return [
        (
            "Backbone",
            f"{network.backbone}, {network.parameters:,} parameters, weights: {network.weights}",
        ),
        ("Features", f"{network.n_features:,}, pooling {network.pooling}, views {card.views}"),
        (
            "Input",
            f"{network.size} px, window {pixels.window or pixels.ct_window or 'none'}, "
            f"stain {pixels.stain or 'none'}",
        ),
        ("Slides' tiles", f"{pixels.tile_size} px at {pixels.mpp} µm per pixel"),
        ("Precision", card.precision),
        ("Fingerprint", card.fingerprint),
    ]


def _describe_versions(versions: dict[str, str]) -> tuple[str, str]:
    return "Made with", format_list((f"{name} {version}" for name, version in versions.items()), 30)
