import numpy as np
import pandas as pd
import pytest

import featboost
from featboost import FeatboostError
from featboost.model.serialization import save_model


@pytest.fixture
def study(write_slide_files):
    """STAMP's layout: 20 patients of two slides each."""
    names = list(write_slide_files("slides", np.repeat(0.5 * (np.arange(20) % 2), 2), tiles=10))
    patients = [f"Q-{n}" for n in range(20)]
    slides = pd.DataFrame(
        {"PATIENT": np.repeat(patients, 2), "FILENAME": [f"{n}.h5" for n in names]}
    )
    patient_table = pd.DataFrame(
        {"PATIENT": patients, "MSI": ["MSS", "MSI"] * 10, "age": range(40, 60)}
    )
    slides.to_csv("slide.csv", index=False)
    patient_table.to_csv("clini.csv", index=False)
    return featboost.import_features("slides").path, slides, patient_table


def list_predictions(result):
    actual = result.predictions
    return sorted(
        zip(
            actual.paths,
            actual.samples.labels,
            actual.extra_columns["group"],
            actual.outputs[:, 0],
            strict=True,
        )
    )


def test_two_tables_equal_their_join(study, run_cross_validation):
    store, slides, patient_table = study
    joined = slides.merge(patient_table).rename(columns={"FILENAME": "path"})
    expected = run_cross_validation(store, labels=joined, label_column="MSI")
    assert expected.metrics.n_groups == 20
    untidy = patient_table.iloc[::-1].assign(
        PATIENT=lambda table: " " + table["PATIENT"].str.lower()
    )
    with open("untidy.csv", "w") as file:
        file.write("Clinical data\n\n" + untidy.rename(columns=str.title).to_csv(sep=";"))
    other_id = [table.rename(columns={"PATIENT": "donor"}) for table in (slides, patient_table)]
    for tables in (["clini.csv", "slide.csv"], ["slide.csv", "untidy.csv"], other_id):
        assert list_predictions(
            run_cross_validation(store, labels=tables, label_column="MSI")
        ) == list_predictions(expected)


@pytest.mark.usefixtures("skip_report")
def test_cli_accepts_two_tables_and_the_recipe_reproduces_the_run(study, cli):
    flags = ["--labels", "clini.csv", "--labels", "slide.csv", "--label-column", "MSI"]
    output = cli("classify", study[0], *flags, "--bags", "group", "-o", "one")
    assert "Label source column 'MSI' Patient ids column 'PATIENT'" in " ".join(output.split())
    cli("run", "one/recipe.toml", "-o", "two")
    first, second = (featboost.load_run(name) for name in ("one", "two"))
    assert set(first.predictions["path"]) == set(study[2]["PATIENT"])
    assert first.predictions.equals(second.predictions)
    assert len(list((first.folder / "heat-maps").glob("*.geojson"))) == 40
    cli("import", "slides", *flags, "-o", "labelled.h5")
    assert len(first.model.predict("labelled.h5")) == 20
    assert len(featboost.predict(first.model, study[0], labels="slide.csv").predictions) == 20
    assert (
        featboost.classify("labelled.h5", label_column="age", target="number").metrics.n_groups
        == 20
    )


def test_join_counts_unmatched_patients(study, run_cross_validation):
    store, slides, patient_table = study
    notes = " ".join(
        run_cross_validation(
            store, labels=[slides[2:], patient_table[:-2]], label_column="MSI"
        ).metrics.notes
    )
    assert "With no image: 1 patient" in notes and "with no label: 6" in notes


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda table: pd.concat([table, table[:1].assign(MSI="MSI")]), "different values for Q-0"),
        (lambda table: table.assign(PATIENT=range(20)), "names none of the images' patients"),
        (lambda table: table.rename(columns={"PATIENT": "who"}), "share no column"),
        (lambda table: table.rename(columns={"MSI": "status"}), "no labels in a column 'MSI'"),
    ],
)
def test_join_rejects_incompatible_tables(study, run_cross_validation, modify, message):
    with pytest.raises(FeatboostError, match=message):
        run_cross_validation(study[0], labels=[study[1], modify(study[2])], label_column="MSI")


@pytest.mark.usefixtures("skip_report")
def test_patient_table_joins_patient_directories(tiles, tmp_path):
    for file in tiles.glob("*/*"):
        (directory := tmp_path / "data" / file.stem.rpartition("-")[0]).mkdir(
            parents=True, exist_ok=True
        )
        (directory / f"{file.stem[-1]}.jpg").write_bytes(file.read_bytes())
    names = sorted(directory.name for directory in (tmp_path / "data").iterdir())
    table = pd.DataFrame({"Patient ID": names, "label": [name.partition("-")[0] for name in names]})
    metrics = featboost.run("data", labels=table, no_pictures=True).metrics
    assert (metrics.n_images, metrics.patients.n, len(metrics.classes)) == (90, 30, 3)


@pytest.fixture
def make_clinical_store(make_store, tmp_path):
    """A number that follows one of 300 features, age and sex. A tenth of the ages are missing."""

    def make_cohort(seed=0, image_weight=1.0):
        random = np.random.RandomState(seed)
        features, age = random.normal(size=(300, 300)).astype("f4"), random.normal(60, 10, 300)
        features[:, :30] += (signal := random.normal(size=300))[:, None]
        sex = random.choice(["F", "m", "M"], 300)
        y = image_weight * signal + (age - 60) / 10 + (sex == "F") + 0.3 * random.normal(size=300)
        ages = [
            ["", "NA"][row % 2] if row < 30 else f"{years:.0f}" for row, years in enumerate(age)
        ]
        columns = {"Age": ages, "sex": sex}
        return make_store(
            tmp_path / f"{seed}.h5",
            features,
            y.round(3).astype(str),
            groups=[f"{seed}-{n}" for n in range(300)],
            columns=columns,
            hashes=[f"{seed}-{n}" for n in range(300)],
        )

    return make_cohort


def test_covariates_are_scored_alone_and_with_images(make_clinical_store):
    run = featboost.classify(make_clinical_store(), target="number", covariates="age,sex")
    actual = run.metrics.covariates
    assert (
        0.35 < actual.alone.r2 < 0.6 and 0.3 < actual.images_alone.r2 < 0.5 and run.metrics.r2 > 0.8
    )
    assert (
        actual.gain == pytest.approx(run.metrics.mae - actual.alone.mae) and actual.p_value < 0.001
    )
    assert actual.n_missing == {"age": 30, "sex": 0}
    assert "Covariates alone" in (run.folder / "report.html").read_text()
    assert featboost.evaluate(run.folder, make_clinical_store(seed=1)).metrics.r2 > 0.8


def test_covariates_retain_their_score_beside_noise_features(
    make_clinical_store, run_cross_validation
):
    metrics = run_cross_validation(
        make_clinical_store(image_weight=0), "lightgbm", target="number", covariates="age,sex"
    ).metrics
    assert metrics.r2 > metrics.covariates.alone.r2 - 0.02


@pytest.mark.parametrize("head", ["lightgbm", "linear", "svm"])
def test_covariate_model_requires_covariates_to_predict(
    run_cross_validation, tiles, tiles_store, head
):
    files = sorted(tiles.glob("*/*"))
    marker = np.repeat(np.random.RandomState(0).permutation(30) % 2, 3)
    table = pd.DataFrame(
        {"path": files, "label": np.array(["normal", "tumour"])[marker], "psa": 4 + 5 * marker}
    )
    run = run_cross_validation(tiles_store, head, labels=table, covariates="psa")
    assert run.metrics.auc > 0.95 and run.metrics.covariates.images_alone.auc < 0.8
    save_model(run.model, "model.featboost")
    model = featboost.load_model("model.featboost")
    assert (model.predict(table).prediction == table["label"]).all()
    with pytest.raises(FeatboostError, match="no column 'psa'"):
        model.predict(tiles)
    assert len(featboost.predict(model, tiles, labels=table[["path", "psa"]]).predictions) == 90


def test_join_rejects_conflicting_tables(study, run_cross_validation):
    store, slides, patient_table = study
    both = slides.merge(patient_table)
    assert (
        run_cross_validation(
            store, labels=[both, patient_table], label_column="MSI", covariates="age"
        ).metrics.n_test
        == 40
    )
    for column, value in (("MSI", "MSI"), ("age", 99)):
        with pytest.raises(FeatboostError, match=f"has the {column} '{value}'"):
            run_cross_validation(
                store,
                labels=[both.assign(**{column: value}), patient_table],
                label_column="MSI",
                covariates="age",
            )


@pytest.mark.usefixtures("skip_report")
def test_predict_marks_out_of_distribution_covariates(study):
    store, slides, patient_table = study
    patient_table["sex"] = list("FFMM") * 5
    options = {"label_column": "MSI", "covariates": "age,sex", "bags": "group"}
    run = featboost.classify(store, labels=[slides, patient_table], **options)
    assert "the 40 slides" in run.metrics.kept_apart
    unusual = patient_table.copy()
    unusual.loc[0, "age"], unusual.loc[1, "sex"] = 40 * 365, "male"
    usual, result = (
        featboost.predict(run.model, store, labels=[slides, item])
        for item in (patient_table, unusual[:-1])
    )
    marked = result.predictions.paths[result.predictions.unfamiliar & ~usual.predictions.unfamiliar]
    assert set(marked) == {"Q-0", "Q-1", "Q-19"}
    assert "1 patient, Q-19" in " ".join(result.notes) and "14600 for Q-0" in " ".join(result.notes)
    assert (
        featboost.evaluate(run, store, labels=[slides, patient_table]).metrics.left_out.n_trained_on
        == 20
    )
    with pytest.raises(FeatboostError, match=r"'age' of .* is empty"):
        featboost.classify(store, labels=[slides, patient_table.assign(age=None)], **options)
