import io
import zipfile
from pathlib import Path

import pytest

from featboost.api.options import build_recipe
from featboost.keywords import ClassifyKeywords
from featboost.samples import find_samples
from featboost.samples.labels import apply_label_options
from featboost.samples.survival import read_survival


@pytest.fixture
def write_table():
    """Write rows of cells as a delimited file, and return its name."""

    def write(name, rows, delimiter=","):
        lines = (delimiter.join(map(str, row)) for row in rows)
        Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return name

    return write


@pytest.fixture
def label_files(touch_files):
    """Create empty images in data/, and return their samples under the options of `classify`."""

    def load_samples(paths, source="data", training_schema=None, **options):
        touch_files(Path("data"), *paths)
        recipe = build_recipe(options, ClassifyKeywords)
        samples = find_samples(
            source,
            recipe.data,
            needs_labels=not recipe.labels.tables,
            training_schema=training_schema,
        )
        samples = apply_label_options(samples, recipe.labels, recipe.data, source)
        if recipe.labels.target_name == "survival":
            return read_survival(samples, source)
        return samples

    return load_samples


@pytest.fixture(scope="session")
def make_workbook():
    return build_workbook


def build_workbook(*sheets, merged="Z1:Z2"):
    """Return a minimal .xlsx file. A sheet maps references such as "A1" to text or numbers."""
    namespace = "http://schemas.openxmlformats.org"
    relationships = f"{namespace}/officeDocument/2006/relationships"

    def format_cell(reference, value):
        if isinstance(value, str):
            return f'<c r="{reference}" t="inlineStr"><is><t>{value}</t></is></c>'
        return f'<c r="{reference}"><v>{value}</v></c>'

    def format_relationships(*targets):
        items = [
            f'<Relationship Id="r{n}" Type="{relationships}/{role}" Target="{target}"/>'
            for n, (role, target) in enumerate(targets)
        ]
        return f"<Relationships>{''.join(items)}</Relationships>"

    data, numbers = io.BytesIO(), range(len(sheets))
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("_rels/.rels", format_relationships(("officeDocument", "xl/workbook.xml")))
        archive.writestr(
            "xl/_rels/workbook.xml.rels",
            format_relationships(*[("worksheet", f"worksheets/{n}.xml") for n in numbers]),
        )
        names = "".join(f'<sheet name="S{n}" sheetId="{n + 1}" r:id="r{n}"/>' for n in numbers)
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{relationships}"><sheets>{names}</sheets></workbook>',
        )
        for n, sheet in enumerate(sheets):
            rows = "".join(f"<row>{format_cell(*item)}</row>" for item in sheet.items())
            merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>'
            archive.writestr(
                f"xl/worksheets/{n}.xml",
                f"<worksheet><sheetData>{rows}</sheetData>{merges}</worksheet>",
            )
    return data.getvalue()
