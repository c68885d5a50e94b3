"""The single path from a file, an upload or an array to pixels."""

from featboost.images.arrays import WHOLE, Pixels
from featboost.images.formats import get_file_stamp
from featboost.images.hashing import Location, compute_content_hash
from featboost.images.headers import ImageInfo, describe_image
from featboost.images.intensity import describe_intensity, infer_pixel_options
from featboost.images.pixels import (
    check_pixel_options,
    decode_pixels,
    read_mask,
    read_pixels,
    read_representative_image,
    to_pixels,
)
from featboost.images.profiles import DecoderProfile, get_decoder_profile
from featboost.images.slides import compute_tile_extent, read_slide_thumbnail

__all__ = [
    "WHOLE",
    "DecoderProfile",
    "ImageInfo",
    "Location",
    "Pixels",
    "check_pixel_options",
    "compute_content_hash",
    "compute_tile_extent",
    "decode_pixels",
    "describe_image",
    "describe_intensity",
    "get_decoder_profile",
    "get_file_stamp",
    "infer_pixel_options",
    "read_mask",
    "read_pixels",
    "read_representative_image",
    "read_slide_thumbnail",
    "to_pixels",
]
