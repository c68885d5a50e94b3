"""The script of the process in which OpenSlide runs. It does not import featboost.

It reads one JSON request per line. Each response is one JSON line followed by `length` bytes.
"""

import functools
import json
import os
import signal
import sys

import openslide

_PROPERTIES = ("openslide.bounds-x", "openslide.bounds-y", "openslide.mpp-x", "openslide.vendor")


@functools.lru_cache(maxsize=2)
def open_slide(file: str, stamp: tuple[int, ...]) -> openslide.OpenSlide:
    return openslide.OpenSlide(file)


def handle_request(
    file: str, stamp: list[int], region: list[int] | None
) -> tuple[dict[str, object], bytes]:
    """Return the slide's metadata, or the RGBA bytes of `region`: x, y, level, width and height."""
    slide = open_slide(file, tuple(stamp))
    if region is not None:
        x, y, level, width, height = region
        return {}, slide.read_region((x, y), level, (width, height)).tobytes()
    metadata: dict[str, object] = {
        "level_sizes": slide.level_dimensions,
        "level_downsamples": slide.level_downsamples,
        "properties": {
            key: slide.properties[key] for key in _PROPERTIES if key in slide.properties
        },
    }
    return metadata, b""


def main() -> None:
    # The parent handles Ctrl-C, and this process exits when its input closes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Native libraries may print to stdout.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    responses.write(b"ready\n")
    responses.flush()
    for line in sys.stdin.buffer:
        try:
            response, payload = handle_request(**json.loads(line))
        except openslide.OpenSlideUnsupportedFormatError:
            response = {"error": "is truncated, or is not a slide that OpenSlide supports"}
            payload = b""
        except Exception as error:
            # An OpenSlide handle stays in its error state.
            open_slide.cache_clear()
            message = " ".join(str(error).split())[:120]
            response = {"error": f"cannot be read by OpenSlide: {message}"}
            payload = b""
        responses.write(json.dumps({**response, "length": len(payload)}).encode() + b"\n")
        responses.write(payload)
        responses.flush()


if __name__ == "__main__":
    main()
