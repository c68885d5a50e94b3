"""Rerun the benchmarks, and rewrite the tables of docs/performance.md. Run it on an idle machine."""

import argparse
import re
import tempfile
from pathlib import Path

import accuracy
import bags
import commands
import deployment
import labels
import quality
import regions
import scaling
import sites
import speed
import study_design
import targets
from common import BENCHMARK_DIRECTORY, BenchmarkData, run_script

PAGE = BENCHMARK_DIRECTORY.parent / "docs" / "performance.md"


def format_script_output(name, *args):
    return f"```text\n{run_script(name, *args).output.strip()}\n```"


SECTIONS = {
    "extraction": speed.measure_extraction,
    "whole-extraction": speed.measure_extract_command,
    "commands": commands.measure_commands,
    "study": commands.measure_downstream_commands,
    "heads": quality.measure_heads,
    "pretrained": speed.measure_pretrained,
    "grouping": lambda data: format_script_output(
        "grouping.py", data.lung, data.lung_groups, "--scaling"
    ),
    "decoding": lambda data: run_script("decoding.py", "--size", 224).output.strip(),
    "slides": speed.measure_slides,
    "volumes": lambda data: run_script("volumes.py").output.strip(),
    "interfaces": commands.measure_interfaces,
    "serving": speed.measure_serving,
    "table-4": speed.measure_table_4,
    "memory": scaling.measure_memory,
    "million": scaling.measure_million_rows,
    "kills": scaling.measure_kill_recovery,
    "lung": quality.measure_lung,
    "paper": quality.measure_paper,
    "accuracy": accuracy.measure_suite,
    "bags": bags.measure_against_attention,
    "bags-at-scale": bags.measure_at_scale,
    "sites": lambda data: sites.measure_site_adjustment(data.suite),
    "study-design": study_design.measure_scaling,
    "regions": regions.measure_scaling,
    "deployment": deployment.measure_scaling,
    "labels": labels.measure_label_counts,
    "targets": targets.measure_other_targets,
    "review": quality.measure_review,
    "intervals": lambda data: run_script("intervals.py").output.strip(),
    "best-recipe": quality.measure_best_recipe,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the directory of public data sets that the page describes"
    )
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--scratch", type=Path, help="keep generated images and stores here between runs"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        data = BenchmarkData(args.data.absolute(), (args.scratch or Path(temporary)).absolute())
        data.scratch.mkdir(exist_ok=True)
        for name in args.only:
            text = SECTIONS[name](data)
            print(f"{name}\n\n{text}\n", flush=True)
            start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
            before, after = re.split(f"(?s){start}.*{end}", PAGE.read_text(encoding="utf-8"))
            PAGE.write_text(f"{before}{start}\n{text}\n{end}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
