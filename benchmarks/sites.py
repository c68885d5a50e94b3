"""What site confounding costs, and how much of it the site adjustment recovers.

A second scanner is simulated on three two-class tasks. It follows the label in the training images,
and every test image is scored under both scanners.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from common import format_table
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold

from featboost import FeatureExtractor
from featboost.bags.batch import Batch
from featboost.evaluation.dataset import Dataset
from featboost.evaluation.fitting import fit_pipelines
from featboost.evaluation.pipeline_spec import PipelineSpec
from featboost.execution import ExecutionContext
from featboost.samples import Samples, make_string_array

TASKS = {
    "prostate_panda": ("benign", "gleason_3"),
    "lung": ("lung_aca", "lung_scc"),
    "ham10000": ("mel", "nv"),
}
IMAGE_SIZE = (224, 224)
# The fraction of training images whose scanner is their class, and whether the fit adjusts for it.
CONDITIONS = {
    "Unconfounded": (0.5, False),
    "Unconfounded, adjusted": (0.5, True),
    "Confounded": (0.95, False),
    "Confounded, adjusted": (0.95, True),
}


def shift_stain(image):
    mixing = np.array([[1.15, 0.05, 0], [0, 0.9, 0.08], [0.05, 0, 1.1]])
    stained = 256 * np.exp(np.log((image + 1.0) / 256) @ mixing) - 1
    return cv2.GaussianBlur(stained.clip(0, 255), (0, 0), 0.7).astype(np.uint8)


def shift_gamma(image):
    return (255 * (image / 255) ** np.array([1.3, 1.1, 0.85])).astype(np.uint8)


def sharpen_and_compress(image):
    sharpened = cv2.addWeighted(image, 1.8, cv2.GaussianBlur(image, (0, 0), 1.2), -0.8, 0)
    _, encoded = cv2.imencode(".jpg", sharpened, [cv2.IMWRITE_JPEG_QUALITY, 40])
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)


def magnify(image):
    return cv2.resize(image[20:-20, 20:-20], IMAGE_SIZE)


SCANNERS = {
    "Stain and blur": shift_stain,
    "Gamma": shift_gamma,
    "Sharpening and JPEG": sharpen_and_compress,
    "Magnification": magnify,
}


def fit_pipeline(features, y, groups, sites, spec):
    samples = Samples.from_paths("", map(str, range(len(y))), labels=map(str, y))
    samples = samples.assign_columns({"site": make_string_array(map(str, sites))})
    dataset = Dataset.from_features(samples.update_schema(site_column="site"), features, ())
    context = ExecutionContext.from_options(None)
    (fitted,) = fit_pipelines(replace(dataset, groups=groups), [np.arange(len(y))], spec, context)
    return fitted.pipeline


def score_pipeline(pipeline, features, y):
    y_pred = pipeline.predict(Batch.from_instances(features)).argmax(axis=1)
    return 100 * balanced_accuracy_score(y, y_pred)


def iter_folds(y, groups):
    return StratifiedGroupKFold(5, shuffle=True, random_state=0).split(y, y, groups)


def score_conditions(features_by_site, y, groups, head):
    """Return each condition's mean balanced accuracy over five grouped folds."""
    random, scores = np.random.default_rng(0), {name: [] for name in CONDITIONS}
    for train, test in iter_folds(y, groups):
        draws = random.random(len(train))
        test_features = np.concatenate(features_by_site[:, test])
        for name, (agreement, adjusts_sites) in CONDITIONS.items():
            sites = np.where(draws < agreement, y[train], 1 - y[train])
            spec = PipelineSpec(head, adjusts_sites=adjusts_sites)
            pipeline = fit_pipeline(
                features_by_site[sites, train], y[train], groups[train], sites, spec
            )
            scores[name].append(score_pipeline(pipeline, test_features, np.tile(y[test], 2)))
    return [np.mean(values) for values in scores.values()]


def format_results(first_header, means):
    rows = []
    for name, values in means.items():
        ceiling, _, confounded, adjusted = values
        recovered = (adjusted - confounded) / (ceiling - confounded)
        rows.append([name, *(f"{value:.1f}" for value in values), f"{recovered:.0%}"])
    return format_table([first_header, *CONDITIONS, "Recovered"], *rows)


def measure_real_sites(lgg_directory, head="lightgbm", train_count=600):
    """Slices of TCGA-LGG (Buda et al. 2019), sampled so that the largest hospital follows the label."""
    paths = sorted(path for path in lgg_directory.glob("*/*.tif") if "mask" not in path.name)
    y = np.array(
        [cv2.imread(str(path.with_stem(f"{path.stem}_mask"))).any() for path in paths], int
    )
    groups = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    sites = np.array([path.name.split("_")[1] for path in paths])
    agrees = (sites == "DU") == y
    features = FeatureExtractor().fit_transform(paths)
    random, scores = np.random.default_rng(0), {name: [] for name in CONDITIONS}
    for train, test in iter_folds(y, groups):
        shuffled = random.permutation(train)
        for name, (agreement, adjusts_sites) in CONDITIONS.items():
            rows = np.concatenate(
                [
                    shuffled[(y[shuffled] == label) & (agrees[shuffled] == is_agreeing)][:count]
                    for label in (0, 1)
                    for is_agreeing, fraction in ((True, agreement), (False, 1 - agreement))
                    for count in [round(fraction * train_count / 2)]
                ]
            )
            spec = PipelineSpec(head, adjusts_sites=adjusts_sites)
            pipeline = fit_pipeline(features[rows], y[rows], groups[rows], sites[rows], spec)
            scores[name].append(score_pipeline(pipeline, features[test], y[test]))
    return format_results("Sites", {"TCGA-LGG": [np.mean(values) for values in scores.values()]})


def measure_site_adjustment(suite_directory, head="lightgbm"):
    extractor, scores = FeatureExtractor(), {name: [] for name in SCANNERS}
    for task, classes in TASKS.items():
        table = pd.read_csv(suite_directory / f"{task}.csv")
        table = table[table["label"].isin(classes)]
        images = [
            cv2.resize(cv2.imread(str(suite_directory / path), cv2.IMREAD_COLOR_RGB), IMAGE_SIZE)
            for path in table["path"]
        ]
        y, groups = (table["label"] == classes[1]).to_numpy(int), table["group"].to_numpy()
        features = extractor.fit_transform(images)
        for name, simulate in SCANNERS.items():
            features_by_site = np.stack(
                [features, extractor.transform(list(map(simulate, images)))]
            )
            scores[name].append(score_conditions(features_by_site, y, groups, head))
    means = {name: np.mean(values, axis=0) for name, values in scores.items()}
    means["Mean"] = np.mean(list(means.values()), axis=0)
    return format_results("Second scanner", means)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, help="of the suite's manifests, or kaggle_3m with --lgg"
    )
    parser.add_argument("--lgg", action="store_true", help="use the real sites of TCGA-LGG")
    parser.add_argument("--head", default="lightgbm")
    arguments = parser.parse_args()
    measure = measure_real_sites if arguments.lgg else measure_site_adjustment
    print(measure(arguments.directory, arguments.head))
