"""`featboost serve` beside a plain Flask app that calls Keras `predict`, on loopback.

    python benchmarks/serving.py MODEL.featboost [--image FILE] [--seconds 60] [--clients 32]

Each server is warmed, timed with one client for a tenth of the seconds, then loaded with all the
clients. The clients share the machine with the server. Needs flask and psutil.

    python benchmarks/serving.py MODEL.featboost --routes [--image FILE] [--all]

This times each route of `featboost serve` instead, from one client. An input is an image, 64 to a
request, or one GET. Without --all, only plain prediction is run on 100,000.
"""

import argparse
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import simplejpeg
from common import format_table

from featboost.images.synthetic import generate_synthetic_tile
from featboost.serve.uploads import MAX_FILES

HEADERS = {"Content-Type": "multipart/form-data; boundary=featboost-benchmark"}
COLUMNS = {
    "median_ms": "Median, one client (ms)",
    "per_second": "Requests a second",
    "cpu_ms": "CPU time a request (ms)",
    "p99_ms": "99th percentile under load (ms)",
    "errors": "Errors",
    "memory_mb": "Memory (MB)",
    "growth_mb": "Growth under load (MB)",
}
COUNTS = (10, 1_000, 100_000)
PREDICT = "/api/predict"
ROUTES = (
    *(PREDICT, f"{PREDICT}?pictures=true", f"{PREDICT}?explain=true"),
    *("/api/model", "/openapi.json", "/docs", "/", "/upload.js"),
)


def encode_form(*images: bytes) -> bytes:
    head = b'Content-Disposition: form-data; name="files"; filename="image.jpg"'
    parts = (b"--featboost-benchmark\r\n%s\r\n\r\n%s\r\n" % (head, image) for image in images)
    return b"".join(parts) + b"--featboost-benchmark--\r\n"


def encode_jpeg(pixels: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(pixels, 75, "RGB", "420")


@contextmanager
def run_server(command: list[str]) -> Iterator[tuple[int, int]]:
    """A running server's port and process id."""
    environment = os.environ | {"FEATBOOST_TOKEN": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            if not (link := re.search(r"127\.0\.0\.1:(\d+)", server.stdout.readline())):
                sys.exit(f"{' '.join(command)} did not start.")
            yield int(link[1]), server.pid
        finally:
            server.kill()


def open_connection(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


def upload_images(port: int, route: str, images: Iterable[bytes]) -> None:
    """Every image from one client, as many to a request as the server takes."""
    images = iter(images)
    with open_connection(port) as connection:
        while some := list(islice(images, MAX_FILES)):
            connection.request("POST", route, encode_form(*some), HEADERS)
            assert len(json.load(connection.getresponse())["predictions"]) == len(some)


def get_route(port: int, route: str, count: int) -> None:
    with open_connection(port) as connection:
        for _ in range(count):
            connection.request("GET", route)
            response = connection.getresponse()
            assert response.read() and response.status == 200


def measure_route(port: int, pid: int, route: str, images: list[bytes], whole: bool) -> list[str]:
    """The seconds for each count, after a warm-up, and the CPU time of an input in the largest."""
    is_post = route.startswith(PREDICT)
    cells = {}
    for count in (2, *(COUNTS if whole or route == PREDICT else COUNTS[:-1])):
        cpu, started = get_cpu_seconds(pid), time.perf_counter()
        upload_images(port, route, islice(cycle(images), count)) if is_post else get_route(
            port, route, count
        )
        cells[count] = f"{time.perf_counter() - started:.3g} s"
        each = f"{1e3 * (get_cpu_seconds(pid) - cpu) / count:.2f} ms"
    name = f"{'POST' if is_post else 'GET'} {route}"
    return [name, *(cells.get(count, "not run") for count in COUNTS), each]


def run_client(port: int, body: bytes, until: float) -> tuple[list[float], int]:
    """The seconds that each good request took, and the number of others."""
    times, errors = [], 0
    with open_connection(port) as connection:
        while (started := time.perf_counter()) < until:
            try:
                connection.request("POST", PREDICT, body, HEADERS)
                good = "predictions" in json.load(connection.getresponse())
            except OSError, ValueError, http.client.HTTPException:
                good = False
                connection.close()
            times += [time.perf_counter() - started] * good
            errors += not good
    return times, errors


def run_load(
    port: int, body: bytes, clients: int, seconds: float
) -> tuple[list[float], int, float]:
    """The times of good requests, the errors, and good requests a second."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        results = list(
            pool.map(lambda _: run_client(port, body, started + seconds), range(clients))
        )
    times = [one for some, _ in results for one in some]
    if not times:
        sys.exit("The server answered no request with a prediction.")
    return times, sum(errors for _, errors in results), len(times) / (time.perf_counter() - started)


def get_cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def measure_server(
    command: list[str], body: bytes, clients: int, seconds: float
) -> dict[str, float]:
    with run_server(command) as (port, pid):
        process = psutil.Process(pid)
        run_load(port, body, 1, 1)
        run_load(port, body, clients, seconds / 10)
        alone, failed, _ = run_load(port, body, 1, seconds / 10)
        before = process.memory_info().rss / 1e6
        cpu = get_cpu_seconds(pid)
        times, errors, rate = run_load(port, body, clients, seconds)
        cpu = (get_cpu_seconds(pid) - cpu) / len(times)
        after = process.memory_info().rss / 1e6
    figures = (1e3 * statistics.median(alone), rate, 1e3 * cpu, 1e3 * np.percentile(times, 99))
    return dict(zip(COLUMNS, (*figures, failed + errors, after, after - before), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--image", type=Path, help="default: a synthetic 768 px JPEG")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--folder", type=Path, help="only upload this folder, to be timed whole")
    parser.add_argument("--routes", action="store_true", help="time each route instead")
    parser.add_argument("--all", action="store_true", help="with --routes: leave out no cell")
    args = parser.parse_args()
    serve_command = ["-m", "featboost", "serve", args.model, "--port", "0"]
    if args.folder:
        with run_server([sys.executable, *serve_command]) as (port, _):
            files = sorted(args.folder.rglob("*.jp*g"))
            return upload_images(port, PREDICT, map(Path.read_bytes, files))
    if args.routes:
        tiles = (
            generate_synthetic_tile(np.random.RandomState(seed), seed % 3, 224)
            for seed in range(99)
        )
        images = [args.image.read_bytes()] if args.image else list(map(encode_jpeg, tiles))
        with run_server([sys.executable, *serve_command]) as (port, pid):
            rows = [measure_route(port, pid, route, images, args.all) for route in ROUTES]
        return print(
            format_table(["Route", *(f"{n:,}" for n in COUNTS), "Server's CPU, each"], *rows)
        )
    tile = generate_synthetic_tile(np.random.RandomState(0), 0, 768)
    image = args.image.read_bytes() if args.image else encode_jpeg(tile)
    servers = {
        "featboost serve": serve_command,
        "Flask and Keras `predict`": [
            str(Path(__file__).with_name("serving_baseline.py")),
            args.model,
        ],
    }
    print(f"| Server | {' | '.join(COLUMNS.values())} |\n|---{'|--:' * len(COLUMNS)}|")
    rates = []
    for name, command in servers.items():
        row = measure_server(
            [sys.executable, *command], encode_form(image), args.clients, args.seconds
        )
        cells = (f"{value:,.{0 if key == 'errors' else 1}f}" for key, value in row.items())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        rates.append(row["per_second"])
    print(
        f"\n{args.clients} clients for {args.seconds:g} s: {rates[0] / rates[1]:.1f}× the throughput."
    )


if __name__ == "__main__":
    main()
