"""Tiles a second from a slide into `proposed`: `slide_loop.py openslide|featboost SLIDE`."""

import sys
import time

import numpy as np
import openslide

from featboost.config import ExtractorOptions, PixelOptions
from featboost.extraction import Extractor
from featboost.samples import find_samples
from featboost.system import resolve_thread_count

reader, file = sys.argv[1:]
extractor = Extractor.from_options(
    ExtractorOptions(device="cpu"), PixelOptions(), resolve_thread_count()
)
extractor.embed(np.zeros((1, 224, 224, 3), np.uint8))
tiles, slide = find_samples(file), openslide.OpenSlide(file)
started = time.perf_counter()
if reader == "featboost":
    extractor.embed_all(len(tiles), extractor.make_loader(tiles))
else:
    for coordinates in tiles.coords.tolist():
        tile = slide.read_region(coordinates, 0, (256, 256)).convert("RGB").resize((224, 224), 2)
        extractor.embed(np.asarray(tile)[None])
print(len(tiles) / (time.perf_counter() - started))
