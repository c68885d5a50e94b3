"""Run the companion papers' experiments and the distillation study, and print their tables.

    python benchmarks/training.py LUNG CT -o runs/papers --jobs 12 --weights DIRECTORY
    python benchmarks/training.py LUNG CT -o runs/reduced --reduced --weights DIRECTORY

Each experiment is one `featboost` command with a directory under -o. Finished ones are not repeated
and interrupted ones resume. --only takes a regular expression of their names; any other flag, such as
--epochs, goes to every training. --reduced runs the papers' experiments alone, reduced for a CPU.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from papers import PIPELINES, build_paper_commands, build_training_command

UNTRAINED = ("--backbone", "proposed-untrained")
STORES = {"proposed": "proposed-untrained", "dinov2": "hf:facebook/dinov2-small"}
HEADS = ["--head", "lightgbm,linear", "--no-pictures"]
FOLDS = range(1, 6)


def build_distillation_commands(lung, output_directory):
    """Return the commands by name, in order of importance."""

    def build_fold_commands(name, *flags):
        store = ["--teacher", output_directory / "dinov2.h5"]
        return {
            f"{name}.fold{k}": build_training_command(
                "distil", lung, *store, *UNTRAINED, "--fold", k, *flags
            )
            for k in FOLDS
        }

    # The same training as distil.toml, without its teacher.
    recipe_text = re.sub(r"(?m)^teacher.*$", "", (PIPELINES / "distil.toml").read_text())
    (output_directory / "untaught.toml").write_text(recipe_text)
    return {
        **build_fold_commands("student"),
        **{
            f"{name}.heads": ["classify", output_directory / f"{name}.h5", *HEADS]
            for name in STORES
        },
        **{
            f"student-untaught.fold{k}": build_training_command(
                output_directory / "untaught", lung, *UNTRAINED, "--fold", k
            )
            for k in FOLDS
        },
        **build_fold_commands("student-unlabelled", "--no-labels"),
        **{
            f"student-lightgbm.fold{k}": [
                *(
                    "run",
                    lung,
                    "--weights",
                    output_directory / f"student.fold{k}" / "model.featboost",
                ),
                *(
                    "--store",
                    output_directory / f"student.fold{k}.h5",
                    "--split",
                    "unseen",
                    "--no-pictures",
                ),
            ]
            for k in FOLDS
        },
    }


def run_featboost(log, *command_arguments):
    with log.open("a") as file:
        command = [sys.executable, "-m", "featboost", *map(str, command_arguments)]
        if subprocess.run(command, stdout=file, stderr=file).returncode:
            print(f"failed: see {log}", flush=True)


def print_tables(output_directory):
    folds = defaultdict(list)
    print("| Run | Network | Accuracy (95% interval) | Macro-F1 | Precision | Recall | AUC | Best epoch "
          "| Seconds | Parameters | File MB |\n" + "|---" * 11 + "|")  # fmt: skip
    for path in sorted(output_directory.glob("*/metrics.json")):
        name, metrics = path.parent.name, json.loads(path.read_text())
        if ".fold" in name:
            folds[name.partition(".fold")[0]].append(metrics)
        elif record := metrics.get("training"):
            low, high = metrics["intervals"]["accuracy"]
            precision = np.mean([row["precision"] or 0 for row in metrics["per_class"].values()])
            print(
                f"| {name} | {record['network']} "
                f"| {metrics['accuracy']:.2%} ({low:.1%} to {high:.1%}) "
                f"| {metrics['macro_f1']:.4f} | {precision:.4f} | {metrics['balanced_accuracy']:.4f} "
                f"| {metrics['auc']:.4f} | {record['best_epoch']} of {len(record['history']['loss'])} "
                f"| {record['seconds']:.0f} | {record['parameters']:,} "
                f"| {path.with_name('model.featboost').stat().st_size / 1e6:.1f} |"
            )
    print("\n| Five grouped folds | Accuracy | Each fold |\n|---|---|---|")
    for path in sorted(output_directory.glob("*.heads/metrics.json")):
        for head in json.loads(path.read_text())["heads"]:
            print(f"| {path.parent.stem}, {head['name']} | {head['accuracy']:.2%} | |")
    for name, runs in folds.items():
        scores = [run["accuracy"] for run in runs]
        pooled = np.average(scores, weights=[run["n_test"] for run in runs])
        print(f"| {name} | {pooled:.2%} | {', '.join(f'{score:.1%}' for score in scores)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lung", help="LC25000's three lung classes")
    parser.add_argument("ct", help="the chest CT set, with its train, valid and test directories")
    parser.add_argument("-o", dest="output", type=Path, default=Path("runs/papers"))
    parser.add_argument("--weights", type=Path, help="the output directory of keras_weights.py")
    parser.add_argument("--reduced", action="store_true", help="give it an -o of its own")
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--threads", type=int, default=4, help="of each job")
    arguments, extra = parser.parse_known_args()
    output_directory = arguments.output.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    commands = build_paper_commands(
        arguments.lung, arguments.ct, output_directory, arguments.weights, arguments.reduced
    )
    if not arguments.reduced:
        commands |= build_distillation_commands(arguments.lung, output_directory)
    pending = {
        name: command + extra * (command[0] == "train")
        for name, command in commands.items()
        if re.search(arguments.only, name)
        and not (output_directory / name / "metrics.json").exists()
    }
    for name, backbone in STORES.items():
        store = output_directory / f"{name}.h5"
        if not store.exists() and any(store in command for command in pending.values()):
            run_featboost(
                output_directory / f"{name}.log",
                "extract",
                arguments.lung,
                "--backbone",
                backbone,
                "-o",
                store,
            )

    def run_experiment(name):
        run_featboost(
            output_directory / f"{name}.log",
            *pending[name],
            "-o",
            output_directory / name,
            "--threads",
            arguments.threads,
        )

    # Those that start with `run` use a network that another experiment trains.
    for is_dependent in (False, True):
        with ThreadPoolExecutor(arguments.jobs) as pool:
            list(
                pool.map(
                    run_experiment,
                    [name for name in pending if (pending[name][0] == "run") == is_dependent],
                )
            )
    print_tables(output_directory)


if __name__ == "__main__":
    main()
