"""GPU benchmarks: speed against a DataLoader, JPEG decoding on the GPU, and scores in f16."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import BenchmarkData, format_table, list_jpegs, run_script
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold

from featboost import FeatureExtractor, make_head
from featboost.store.card import compute_relative_error
from pipelines import THREAD_COUNT, decode_on_gpu

SUITE_SETS = ("ct", "herlev", "ham10000", "prostate_panda", "lung", "lgg_mri", "busi")
RESNET50 = "timm:resnet50.a1_in1k"


def measure_rate(pipeline, data, args, *options):
    directory = data.make_distinct_copies(data.large, args.images)
    options = ("--device", "gpu", "--repeats", args.repeats, *options)
    return run_script("pipelines.py", pipeline, directory, *options).result["rate"]


def benchmark_speed(data, args):
    """The baseline runs the whole of ResNet50; featboost's default omits its last stage."""
    rows = []
    loader_options = ("--batch", 64, "--workers", THREAD_COUNT, "--precision", "f16")
    paths = list_jpegs(data.large)[::6]
    networks = (("proposed", None, ["multiscale"]), (RESNET50, args.weights, ["cut", "multiscale"]))
    for backbone, weights, poolings in networks:
        network_options = ["--backbone", backbone]
        if weights:
            network_options += ["--weights", weights]
        baseline_rate = measure_rate("data_loader", data, args, *network_options, *loader_options)
        for pooling in poolings:
            rate = measure_rate("featboost", data, args, *network_options, "--pooling", pooling)
            extractor = FeatureExtractor(
                backbone, weights=weights, pooling=pooling, device="gpu"
            ).fit()
            reference = clone(extractor).set_params(device="cpu", precision="f32")
            error = compute_relative_error(extractor.transform(paths), reference.transform(paths))
            rates = f"{baseline_rate:,.0f}", f"{rate:,.0f} ({rate / baseline_rate:.2f}×)"
            rows.append(
                [f"{backbone}, {pooling}", extractor.card_.precision, f"{error:.4%}", *rates]
            )
            print(*rows[-1], flush=True)
    header = [
        "768 px files a second",
        "Precision",
        "Error against CPU f32",
        "DataLoader",
        "featboost",
    ]
    return format_table(header, *rows)


def benchmark_decoding(data, args):
    paths = [str(path) for path in list_jpegs(data.large)]
    extractor = FeatureExtractor(device="gpu").fit()
    gpu_images = decode_on_gpu(paths, extractor.card_.network.size).cpu().numpy()
    error = compute_relative_error(extractor.transform(gpu_images), extractor.transform(paths))
    cpu_rate = measure_rate("decode_only", data, args)
    gpu_rate = measure_rate("gpu_decode_only", data, args, "--batch", 256)
    return format_table(
        ["Decoder", "768 px files a second", "Change in the features of proposed"],
        [f"{THREAD_COUNT} CPU threads", f"{cpu_rate:,.0f}", ""],
        ["nvJPEG", f"{gpu_rate:,.0f}", f"{error:.1%}"],
    )


def score_features(features, labels, groups):
    """Return the balanced accuracy of the default head over five grouped folds, in percent."""
    predictions = np.empty_like(labels)
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0).split(features, labels, groups)
    for train, test in folds:
        head = make_head("lightgbm", threads=1).fit(features[train], labels[train])
        predictions[test] = head.predict(features[test])
    return 100 * balanced_accuracy_score(labels, predictions)


def benchmark_precision(data, args):
    manifests = [pd.read_csv(data.suite / f"{name}.csv", dtype=str) for name in SUITE_SETS]
    rows = []
    for backbone in (RESNET50, "hf:facebook/dinov2-small"):
        for precision in ("f32", "f16"):
            extractor = FeatureExtractor(backbone, device="gpu", precision=precision)
            tasks = [
                delayed(score_features)(
                    extractor.transform([data.suite / path for path in manifest["path"]]),
                    manifest["label"].to_numpy(),
                    manifest["group"].fillna(manifest["path"]).to_numpy(),
                )
                for manifest in manifests
            ]
            scores = Parallel(min(len(tasks), THREAD_COUNT))(tasks)
            rows.append(
                [backbone, precision, *(f"{score:.1f}" for score in (*scores, np.mean(scores)))]
            )
            print(*rows[-1], flush=True)
    return format_table(["Backbone", "Precision", *SUITE_SETS, "Mean"], *rows)


BENCHMARKS = {
    "speed": benchmark_speed,
    "decoding": benchmark_decoding,
    "precision": benchmark_precision,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public data sets")
    parser.add_argument("--images", type=int, default=12_800, help="the number of files to time")
    parser.add_argument("--weights", help="for timing ResNet50 offline: a file, or random")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        data = BenchmarkData(args.data, Path(scratch_directory))
        for name in args.only:
            print(BENCHMARKS[name](data, args), flush=True)


if __name__ == "__main__":
    main()
