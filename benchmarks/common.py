"""Shared benchmark utilities: data sets, command timing and tables."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import featboost  # noqa: F401  # Disables the libraries' telemetry, for the baselines too.
from featboost.report.text_tables import format_markdown_table

BENCHMARK_DIRECTORY = Path(__file__).parent
FEATBOOST = [Path(sys.executable).with_name("featboost")]


@dataclass(frozen=True)
class BenchmarkData:
    """The public data sets in the layout of docs/performance.md, and a scratch directory."""

    root: Path
    scratch: Path

    @property
    def lung(self):
        return self.root / "lc25000-lung-224"

    @property
    def lung_groups(self):
        return self.root / "lc25000-lung-groups.csv"

    @property
    def large(self):
        return self.root / "lc25000-768-sample"

    @property
    def ct(self):
        return self.root / "chest-ct-224"

    @property
    def suite(self):
        return self.root / "suite"

    def make_distinct_copies(self, source, count):
        """Write `count` JPEGs with distinct hashes. Decoders ignore bytes after the end marker."""
        directory = self.scratch / f"{source.name}-{count}"
        if not directory.exists():
            files = list_jpegs(source)
            for index, file in enumerate(islice(cycle(files[:: len(files) // count or 1]), count)):
                destination = directory / file.parent.name / f"{index:06}.jpeg"
                destination.parent.mkdir(parents=True, exist_ok=True)
                destination.write_bytes(file.read_bytes() + b"%d" % index)
        return directory

    def clear_path(self, name):
        """Delete `name` from the scratch directory, and return its path."""
        path = self.scratch / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        return path


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    megabytes: float
    output: str

    @property
    def result(self):
        """The JSON that a script printed last."""
        return json.loads(self.output.splitlines()[-1])


def list_jpegs(directory):
    return sorted(Path(directory).rglob("*.jp*g"))


# A child inherits its parent's peak memory, so a minimal interpreter launches and measures it.
_LAUNCHER_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{time.perf_counter() - start_time} {usage.ru_maxrss}", end="")
sys.exit(status != 0)
"""


def time_command(*command, cwd=None, env=None):
    """Run `command`, and return its wall time, peak memory and output."""
    process = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, *map(str, command)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | (env or {}),
    )
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr[-3000:]}")
    output, _, measurements = process.stdout.rpartition("\n")
    seconds, peak = map(float, measurements.split())
    return CommandResult(seconds, peak / (1e6 if sys.platform == "darwin" else 1e3), output)


def time_featboost(*args, **options):
    return time_command(*FEATBOOST, *args, **options)


def run_script(name, *args, **options):
    return time_command(sys.executable, BENCHMARK_DIRECTORY / name, *args, **options)


def measure_median_seconds(run, repeat_count=5):
    return statistics.median(run().seconds for _ in range(repeat_count))


def format_table(*rows):
    return format_markdown_table([[str(cell) for cell in row] for row in rows])
