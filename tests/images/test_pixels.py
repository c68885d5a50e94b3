import io
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from featboost.config import PixelOptions
from featboost.errors import BadImageError
from featboost.images import (
    compute_content_hash,
    decode_pixels,
    describe_image,
    infer_pixel_options,
    read_pixels,
    to_pixels,
)
from featboost.images.synthetic import generate_synthetic_tile

FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF"]


def encode_image(image, format, mode=None, **options):
    data = io.BytesIO()
    Image.fromarray(image).convert(mode).save(data, format, **options)
    return data.getvalue()


def encode_tiff(image, **options):
    data = io.BytesIO()
    tifffile.imwrite(data, image, **options)
    return data.getvalue()


def read_as_study(data, size):
    """Decode `data` with the scale of a study that consists of this file."""
    Path("study").write_bytes(data)
    return read_pixels("study", size, infer_pixel_options(PixelOptions(), ["study"]))[0]


def read_with_pillow(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))


@pytest.mark.parametrize(
    ("format", "mode"),
    [(format, "RGB") for format in FORMATS]
    + [("JPEG", mode) for mode in ("L", "CMYK")]
    + [(format, mode) for format in ("PNG", "TIFF") for mode in ("1", "L", "LA", "P", "RGBA")]
    + [("TIFF", "CMYK"), ("BMP", "P")],
)
def test_read_pixels_matches_pillow_for_any_extension(tmp_path, sample_image, format, mode):
    file = tmp_path / "é.JPG"
    file.write_bytes(data := encode_image(sample_image, format, mode))
    pixels, digest = read_pixels(str(file), 96, location=(-1, -1))
    np.testing.assert_allclose(pixels, read_with_pillow(file), atol=1 if mode == "CMYK" else 0)
    np.testing.assert_array_equal(decode_pixels(data, "upload", 96), pixels)
    assert digest == compute_content_hash(str(file)) == xxhash.xxh3_128_hexdigest(data)


@pytest.mark.parametrize("format", FORMATS)
def test_describe_image_detects_format_by_content(tmp_path, sample_image, format):
    (tmp_path / "x.png").write_bytes(encode_image(sample_image[:40], format))
    assert describe_image(str(tmp_path / "x.png"))[:3] == (format, 96, 40)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(sample_image, format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encode_image(sample_image, format, exif=exif)
    expected = read_with_pillow(io.BytesIO(data))
    np.testing.assert_array_equal(decode_pixels(data, "x", 96), expected)
    np.testing.assert_array_equal(to_pixels(Image.open(io.BytesIO(data)), 96), expected)


@pytest.fixture(scope="module")
def large_image():
    return generate_synthetic_tile(np.random.RandomState(1), 2, 512)


@pytest.mark.parametrize("shape", [(512, 512), (224, 224), (509, 131), (40, 300), (1, 1)])
@pytest.mark.parametrize("size", [64, 100, 256])
def test_resize_is_uncropped_and_equal_for_jpeg_and_array(
    large_image, compute_pixel_error, shape, size
):
    data = encode_image(large_image[: shape[0], : shape[1]], "JPEG", quality=90)
    full = Image.open(io.BytesIO(data))
    pixels = decode_pixels(data, "x", size)
    assert pixels.shape == (size, size, 3) and pixels.flags.c_contiguous
    assert compute_pixel_error(pixels, to_pixels(np.asarray(full), size)) < 2.5
    # Halving an odd side moves the far edge by a fraction of a pixel, which Pillow does not.
    if shape != (509, 131):
        assert compute_pixel_error(pixels, full.resize((size, size), Image.Resampling.BICUBIC)) < 4


@pytest.mark.parametrize("size", [50, 64, 224])
def test_downsampling_does_not_alias(size):
    stripes = np.tile(np.uint8([0, 255]), (768, 384))
    np.testing.assert_allclose(to_pixels(stripes, size), 127.5, atol=1)


def scale_to_depth(image, bits):
    return np.round(image * ((2**bits - 1) / 255)).astype(np.uint16)


HIGH_DEPTH_WRITERS = {
    "12 bits in a 16-bit PNG": lambda x: imagecodecs.png_encode(scale_to_depth(x, 12)),
    "16-bit PNG": lambda x: imagecodecs.png_encode(scale_to_depth(x, 16)),
    "12 bits in a big-endian TIFF": lambda x: encode_tiff(scale_to_depth(x, 12), byteorder=">"),
    "planar 16-bit TIFF": lambda x: encode_tiff(
        scale_to_depth(x, 16).transpose(2, 0, 1), photometric="rgb"
    ),
    "float BigTIFF": lambda x: encode_tiff(np.float32(x / 255), photometric="rgb", bigtiff=True),
    "tiled TIFF": lambda x: encode_tiff(x, tile=(32, 32), compression="lzw"),
    "lossless JPEG": lambda x: imagecodecs.jpeg8_encode(x, lossless=True),
    "12-bit JPEG": lambda x: imagecodecs.jpeg8_encode(scale_to_depth(x, 12), 100, bitspersample=12),
}


@pytest.mark.parametrize("write", HIGH_DEPTH_WRITERS.values(), ids=HIGH_DEPTH_WRITERS)
def test_high_depth_formats_round_trip(sample_image, compute_pixel_error, write):
    expected = cv2.resize(sample_image, (24, 24), interpolation=cv2.INTER_AREA)
    assert compute_pixel_error(read_as_study(write(sample_image), 24), expected) < 1


def test_min_is_white_is_inverted(sample_image):
    data = encode_tiff(65535 - scale_to_depth(sample_image[..., 1], 16), photometric="miniswhite")
    np.testing.assert_array_equal(decode_pixels(data, "x", 96)[..., 0], sample_image[..., 1])


def test_window_sets_scale_of_high_depth_image():
    image = np.uint16([[0, 1000], [1100, 5000]])
    pixels = to_pixels(image, 2, PixelOptions(window="1128,256"))
    assert pixels[..., 0].tolist() == [[0, 0], [100, 255]]
    with pytest.raises(BadImageError, match="Hounsfield"):
        to_pixels(image, 2, PixelOptions(window="lung"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        np.float32,
        np.int64,
        lambda x: scale_to_depth(x, 16),
        lambda x: np.dstack([x, x[..., 0]]),
        np.asfortranarray,
        Image.fromarray,
    ],
)
def test_to_pixels_is_independent_of_array_type(sample_image, convert):
    np.testing.assert_array_equal(to_pixels(convert(sample_image), 96), sample_image)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 9, 9)), "channels last"),
        (np.zeros((0, 9)), "shape"),
        (np.full((9, 9), -0.5), "black and white are unknown"),
        (np.full((9, 9), 2.5), "black and white are unknown"),
        (np.full((9, 9), np.nan), "NaN"),
        (None, "array of numbers"),
    ],
)
def test_ambiguous_array_is_rejected(image, message):
    with pytest.raises(BadImageError, match=message):
        to_pixels(image, 8)


def test_oversized_header_is_rejected_before_decoding(sample_image):
    png, jpeg, bmp = (
        bytearray(encode_image(sample_image, format)) for format in ("PNG", "JPEG", "BMP")
    )
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into("<II", bmp, 18, 60_000, 60_000)
    tif = encode_tiff(sample_image[..., 0]).replace(
        struct.pack("<II", 1, 96), struct.pack("<II", 1, 60_000)
    )
    for data in (png, jpeg, bmp, tif):
        with pytest.raises(BadImageError, match="limit of 100,000,000"):
            decode_pixels(bytes(data), "x", 8)


def test_oversized_file_is_rejected(tmp_path, sample_image):
    with open(tmp_path / "x.png", "wb") as file:
        file.write(encode_image(sample_image, "PNG"))
        file.truncate(800_000_001)
    with pytest.raises(BadImageError, match="limit of 800 MB"):
        read_pixels(file.name, 8)


@pytest.mark.parametrize("format", ["TIFF", "PNG", "GIF", "WEBP"])
def test_multi_frame_upload_is_rejected(sample_image, format):
    data = encode_image(
        sample_image, format, save_all=True, append_images=[Image.fromarray(255 - sample_image)]
    )
    with pytest.raises(BadImageError, match=r"^stack contains 2 (pages|frames)"):
        decode_pixels(data, "stack", 8)


@pytest.mark.parametrize(("format", "end"), [("JPEG", b"\xff\xd9"), *[(f, b"") for f in FORMATS]])
def test_truncated_file_is_rejected(sample_image, format, end):
    data = encode_image(sample_image, format)
    with pytest.raises(BadImageError, match=r"^x is truncated"):
        decode_pixels(data[: len(data) * 2 // 3] + end, "x", 8)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FORMATS), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_corrupt_file_returns_pixels_or_one_line_error(sample_image, format, at, patch):
    data = encode_image(sample_image[:16, :16], format)
    try:
        pixels = decode_pixels(data[:at] + patch + data[at + len(patch) :], "x", 8)
    except BadImageError as error:
        assert str(error).startswith("x ") and "\n" not in str(error)
    else:
        assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)


def test_decode_pixels_is_thread_safe(sample_image):
    files = [encode_image(np.roll(sample_image, n, 0), FORMATS[n % 6]) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda data: decode_pixels(data, "x", 40), files))
    np.testing.assert_array_equal(together, [decode_pixels(data, "x", 40) for data in files])


def test_import_is_lazy_and_decoders_do_not_write_to_stderr(tmp_path, sample_image):
    for format in FORMATS:
        data = encode_image(sample_image, format)
        for at in (14, 40, 100, 2000):
            (tmp_path / f"{format}{at}").write_bytes(data[:at] + b"\x07" * 9 + data[at + 9 :])
    (tmp_path / "dicom").write_bytes(bytes(128) + b"DICM" + b"\x02\0\x10\0" * 9)
    script = """
import contextlib, glob, sys
from featboost.images import read_pixels
print(sorted({"cv2", "PIL", "pydicom", "tifffile", "openslide", "pandas"} & set(sys.modules)))
for file in glob.glob("*"):
    with contextlib.suppress(ValueError):
        read_pixels(file, 8)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_transparent_pixels_are_white(sample_image, format):
    actual = []
    for level in (0, 200):
        pixels = np.dstack([sample_image, np.full((96, 96), 255, np.uint8)])
        pixels[:40] = level, 50, level, 0
        actual.append(
            decode_pixels(encode_image(pixels, format, exact=True, lossless=True), "x", 96)
        )
    np.testing.assert_array_equal(*actual)
    assert (actual[0][:40] == 255).all()


def test_hot_pixel_does_not_affect_scale(sample_image):
    grey = sample_image[..., 0].astype(np.uint16) * 16
    hot = grey.copy()
    hot[5, 5] = 65535
    plain, marked = (read_as_study(encode_image(image, "PNG"), 96) for image in (grey, hot))
    assert (plain != marked).any(axis=2).sum() <= 1


def test_real_rasters_match_independent_readers(real_data, compute_pixel_error):
    files = [
        file
        for kind in ("png", "jpeg", "tiff", "other")
        for file in (real_data / "formats" / kind).iterdir()
        if file.name != "multipage.tiff"
    ]
    assert len(files) > 180
    for file in files:
        expected = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
        if expected.dtype == np.uint16:
            depth = {"16bit": 10, "12in16bit": 8}.get(file.name.split(".")[0], 16)
            expected = np.uint8(np.round(expected * (255 / (2**depth - 1))))
        whole = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_UNCHANGED)
        if whole.shape[2:] == (4,):
            expected[whole[..., 3] == 0] = 255
        side = max(expected.shape)
        expected = Image.fromarray(expected[..., ::-1]).resize(
            (side, side), Image.Resampling.BILINEAR
        )
        assert compute_pixel_error(read_as_study(file.read_bytes(), side), expected) < 1, file


def test_real_exif_files_have_equal_orientation(real_data, compute_pixel_error):
    files = [real_data / f"formats/exif/Landscape_{n}.jpg" for n in range(1, 9)]
    first, *others = (read_pixels(str(file), 128)[0] for file in files)
    assert (
        max(compute_pixel_error(first, other) for other in others)
        < 3
        < compute_pixel_error(first, first[:, ::-1])
    )
