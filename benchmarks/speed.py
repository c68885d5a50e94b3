"""The sections of docs/performance.md on extraction throughput, against baselines."""

import json
from functools import partial
from operator import attrgetter

from common import format_table, list_jpegs, run_script, time_featboost

from featboost import FeatureStore
from featboost.api.benchmark import PAPER_HEADS
from featboost.engines.cpu import has_cpu_support
from featboost.images.synthetic import write_synthetic_slide

PRETRAINED_IMAGE_COUNTS = {
    "timm:resnet18.a1_in1k": 128,
    "timm:resnet50.a1_in1k": 64,
    "timm:mobilenetv3_small_100.lamb_in1k": 768,
    "hf:facebook/dinov2-small": 32,
}

# Millions of parameters, seconds to extract, and seconds for each of PAPER_HEADS.
PAPER_TABLE_4 = {
    "vgg19": (171, 32, 4, 5, 54, 35, 30),
    "vgg16": (165, 33, 2, 4, 55, 33, 30),
    "alexnet": (58, 5, 2, 3, 54, 26, 25),
    "inception-resnet-v2": (54, 29, 635, 2, 6, 3, 2),
    "resnet50": (24, 16, 1, 1, 7, 3, 2),
    "inception-v3": (22, 35, 1, 2, 6, 4, 2),
    "googlenet": (5, 9, 1, 4, 76, 23, 16),
    "mobilenet": (3, 7, 7, 9, 15, 13, 10),
    "proposed-paper": (1, 2, 2, 2, 5, 2, 1),
    "proposed": ("-",) * 7,
}

# TensorFlow enables oneDNN only on recent Intel CPUs, although it can be faster on others too.
TENSORFLOW_ENVIRONMENTS = [{"TF_ENABLE_ONEDNN_OPTS": value} for value in "01"]


def measure_throughput(pipeline, *args):
    """Return the steady-state result of pipelines.py, with TensorFlow's faster kernels."""
    environments = TENSORFLOW_ENVIRONMENTS if pipeline in ("paper", "tf_data") else [None]
    results = (run_script("pipelines.py", pipeline, *args, env=env).result for env in environments)
    return max(results, key=lambda result: result["rate"])


def measure_extraction(data):
    directories = [
        data.make_distinct_copies(data.lung, 1920),
        data.make_distinct_copies(data.large, 960),
    ]
    pipelines = {
        "The paper's recipe (imread loop, predict)": ["paper"],
        "tf.data, tuned": ["tf_data", "--batch", 8, 16, 32],
        "featboost, f32": ["featboost", "--precision", "f32"],
        "featboost, default": ["featboost"],
        "Our decoding alone": ["decode_only"],
    }
    rates = {
        name: [measure_throughput(pipeline, directory, *args)["rate"] for directory in directories]
        for name, (pipeline, *args) in pipelines.items()
    }
    rows = []
    for name in pipelines:
        pairs = zip(rates[name], rates["tf.data, tuned"], strict=True)
        rows.append([name, *(f"{rate:,.0f} ({rate / baseline:.2f}×)" for rate, baseline in pairs)])
    return format_table(["Images a second (× tf.data)", "224 px files", "768 px files"], *rows)


def measure_extract_command(data):
    # Fill the page cache, so that the first command is not penalized.
    for file in list_jpegs(data.lung):
        file.read_bytes()

    def run_baseline(env):
        output = data.clear_path("tf.h5")
        return run_script(
            "pipelines.py", "tf_data", data.lung, "--batch", 32, "--save", output, env=env
        )

    def run_extract(**options):
        output = data.clear_path("featboost.h5")
        return time_featboost("extract", data.lung, "-o", output, "--no-grouping", **options)

    # Each runs twice, because TensorFlow occasionally uses one core for an entire run.
    select_fastest = partial(min, key=attrgetter("seconds"))
    baseline = select_fastest(run_baseline(env) for env in TENSORFLOW_ENVIRONMENTS * 2)
    empty_cache = {"FEATBOOST_CACHE": str(data.clear_path("cold"))}
    runs = {
        "tf.data script": baseline,
        "featboost extract --no-grouping": select_fastest(run_extract() for _ in range(2)),
        "The same, first ever run": run_extract(env=empty_cache),
    }
    rows = []
    for name, run in runs.items():
        speedup = baseline.seconds / run.seconds
        rows.append([name, f"{run.seconds:.1f} ({speedup:.2f}×)", f"{run.megabytes:,.0f}"])
    return format_table(["Whole command, 15,000 images", "Seconds", "Peak MB"], *rows)


def measure_pretrained(data):
    baseline_precisions = ["f32", "bf16"] if has_cpu_support("bf16") else ["f32"]
    rows = []
    for name, image_count in PRETRAINED_IMAGE_COUNTS.items():
        args = (data.make_distinct_copies(data.lung, image_count), "--backbone", name)
        loader_args = (*args, "--batch", 4, 16, "--workers", 0, 1)
        if name.startswith("hf:"):
            baseline_rate = measure_throughput("transformers", *args, "--batch", 4, 16)["rate"]
        else:
            baseline_rate = max(
                measure_throughput("data_loader", *loader_args, "--precision", precision)["rate"]
                for precision in baseline_precisions
            )
        row = [name.partition(":")[2], f"{baseline_rate:,.1f}"]
        for precision in ("auto", "f32"):
            result = measure_throughput("featboost", *args, "--precision", precision)
            speedup = result["rate"] / baseline_rate
            row.append(f"{result['rate']:,.1f} ({speedup:.2f}×, {result['precision']})")
        rows.append(row)
    header = ["Images a second", "timm or transformers", "featboost", "with --precision f32"]
    return format_table(header, *rows)


def measure_slides(data):
    small_slide = data.scratch / "small.tif"
    large_slide = data.scratch / "large.tif"
    for file, edge_length in ((small_slide, 10_240), (large_slide, 40_000)):
        if not file.exists():
            write_synthetic_slide(file, edge_length, edge_length)
    baseline_rate = run_script("slide_loop.py", "openslide", small_slide).result
    rate = run_script("slide_loop.py", "featboost", small_slide).result
    store_path = data.clear_path("large.h5")
    run = time_featboost("extract", large_slide, "-o", store_path)
    return format_table(
        ["Generated slide, 256 px tiles", "Result"],
        ["read_region loop into the same engine", f"{baseline_rate:,.0f} tiles a second"],
        ["featboost", f"{rate:,.0f} tiles a second ({rate / baseline_rate:.2f}×)"],
        [
            f"extract, 40,000 × 40,000 px, {len(FeatureStore(store_path)):,} tiles",
            f"{run.seconds:.1f} s, {run.megabytes:,.0f} MB",
        ],
    )


def measure_serving(data):
    run_directory = data.clear_path("served")
    images = data.make_distinct_copies(data.lung, 768)
    time_featboost("run", images, "--store", data.clear_path("served.h5"), "-o", run_directory)
    model = run_directory / "model.featboost"
    return run_script("serving.py", model, "--image", list_jpegs(data.large)[0]).output.strip()


def measure_table_4(data):
    output_directory = data.scratch / "table-4"
    args = (data.lung_groups, "--root", data.lung, "--limit", 150, "--repeats", 1)
    time_featboost("benchmark", *args, "-o", output_directory)
    cells = json.loads((output_directory / "benchmark.json").read_text())["cells"]
    heads = PAPER_HEADS.split(",")
    rows = []
    for name, (paper_parameters, paper_seconds, *paper_head_seconds) in PAPER_TABLE_4.items():
        extraction = cells[name]
        row = [
            name,
            f"{extraction['parameters'] / 1e6:.1f} ({paper_parameters})",
            extraction["features"],
            f"{extraction['cold_s']:.0f}",
            f"{extraction['warm_s']:.1f} ({paper_seconds})",
        ]
        for head, published in zip(heads, paper_head_seconds, strict=True):
            cell = cells[f"{name}|{head}"]
            row.append(f"{cell['fit_s'] + cell['predict_s']:.2f} ({published})")
        rows.append(row)
    header = ["Backbone", "Parameters, M", "Features", "Cold s", "Warm s", *heads]
    return format_table(header, *rows)
