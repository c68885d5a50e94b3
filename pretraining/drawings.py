"""Images with the textures and layouts of medical images. Each is float RGB from 0 to 255."""

import cv2
import numpy as np
from fields import IMAGE_SIZE, X, Y, apply_stains, blend, blur, compute_soft_mask

# Optical densities in red, green and blue.
EOSIN, HAEMATOXYLIN, BLOOD = (0.12, 0.75, 0.3), (1.15, 1.45, 0.55), (0.2, 1.5, 1.2)
MELANIN, GREEN_DYE = (0.55, 0.95, 1.25), (0.75, 0.35, 0.25)


def _sample_stains(painter, *dyes):
    return (
        np.array(dyes)
        * painter.uniform(0.5, 1.5, (len(dyes), 1))
        * painter.uniform(0.7, 1.3, (3, 3))
    )


def _convert_to_rgb(image):
    return cv2.merge([255 * image.astype(np.float32)] * 3)


def draw_tissue(painter):
    """Fibrous stroma, glands lined with nuclei, and empty spaces, at any magnification."""
    radius = painter.sample_log_uniform(1.0, 8)
    fibres = painter.warp(
        painter.sample_noise(
            painter.uniform(0.5, 1.5),
            painter.sample_log_uniform(1, 2),
            painter.sample_log_uniform(1, 8),
        ),
        14,
    )
    shape = painter.sample_noise(
        painter.choose(["band", "band", 2, 2.5]), radius * painter.sample_log_uniform(0.8, 2.5)
    )
    shape = (
        shape
        + painter.uniform(0, 0.35) * painter.sample_noise(1.5)
        + painter.uniform(0, 0.8) * painter.sample_noise(2.5)
    )
    edge = painter.uniform(-0.6, 1.8)
    cells, space = (
        compute_soft_mask(shape - edge + painter.uniform(0.3, 2), 5),
        compute_soft_mask(shape - edge, painter.sample_log_uniform(3, 20)),
    )
    ground = 0.8 + painter.uniform(0.1, 0.4) * fibres + 0.15 * painter.sample_noise(2)
    plasm = painter.uniform(0.3, 1.1) + painter.uniform(0.05, 0.25) * painter.sample_noise(
        1, painter.sample_log_uniform(1, 2)
    )
    solid = 1 - space
    if painter.sample_bernoulli(0.3):
        solid *= compute_soft_mask(
            painter.sample_noise(3) + painter.uniform(-0.3, 1.5) + 0.08 * fibres, 20
        )
    count = min(painter.sample_log_uniform(2000, 16000) / radius**2, 2500)
    nuclei = painter.draw_ellipses(
        count, radius, (cells + painter.uniform(0.03, 0.5)) * solid, painter.sample_noise(2.5)
    )
    if painter.sample_bernoulli(0.5):
        nuclei = np.abs(
            nuclei - painter.uniform(0.2, 0.7) * blur(nuclei, radius / 2) * (nuclei > 0.1)
        )
    nuclei *= np.maximum(
        1 + painter.uniform(0.1, 0.4) * painter.sample_noise(painter.uniform(0, 1), 1.5), 0
    )
    blood = painter.draw_ellipses(
        count * painter.sample_bernoulli(0.4), radius * 0.6, painter.sample_noise(2) - 0.6
    )
    layers = [
        np.maximum(blend(ground, plasm, cells), 0) * solid + 0.04,
        nuclei + painter.uniform(0, 0.35) * cells * solid,
        blood,
    ]
    first = EOSIN if painter.sample_bernoulli(0.85) else painter.choose([MELANIN, GREEN_DYE])
    return apply_stains(layers, _sample_stains(painter, first, HAEMATOXYLIN, BLOOD))


def draw_smear(painter):
    """Single cells with their nuclei, large or small."""
    size = painter.sample_log_uniform(20, 130)
    plasm, nuclei = np.zeros((2, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    for number in range(1 + int(painter.uniform(0, 160) / size)):
        centre = painter.uniform(0, IMAGE_SIZE, 2) if number else (IMAGE_SIZE / 2, IMAGE_SIZE / 2)
        plasm += painter.uniform(0.3, 1) * compute_soft_mask(
            1 - painter.sample_distance_field(size, 6, 0.2, centre),
            painter.sample_log_uniform(4, 40),
        )
        core = painter.sample_distance_field(
            size * painter.uniform(0.1, 0.7), size / 10, 0.12, centre
        )
        nuclei += painter.uniform(0.4, 1.2) * compute_soft_mask(
            1 - core, painter.sample_log_uniform(3, 20)
        )
    zoom = painter.sample_log_uniform(1, 5)
    layers = [
        plasm * (1 + painter.uniform(0.05, 0.3) * painter.sample_noise(1.5, zoom))
        + painter.uniform(0.05, 0.4),
        nuclei
        * (1 + painter.uniform(0.05, 0.3) * painter.sample_noise(painter.uniform(0, 1.5), zoom)),
        painter.draw_ellipses(
            painter.sample_log_uniform(1, 80), painter.sample_log_uniform(2, 14), 1 - plasm
        )
        * painter.uniform(0, 0.7),
    ]
    dyes = _sample_stains(
        painter, painter.choose([EOSIN, GREEN_DYE, GREEN_DYE]), HAEMATOXYLIN, BLOOD
    )
    return blur(apply_stains(layers, dyes), painter.sample_log_uniform(0.4, 2.5))


def draw_skin(painter):
    """Skin or a mucous membrane, with a pigmented or a red patch, vessels, scales and hairs."""
    distance = painter.sample_distance_field(painter.uniform(25, 110), 12, 0.3)
    patch = compute_soft_mask(1 - distance, painter.sample_log_uniform(0.8, 10))
    network = 1 - np.abs(painter.sample_noise("band", painter.sample_log_uniform(0.4, 1.2)))
    pigment = 1 + painter.uniform(0.1, 0.5) * painter.sample_noise(painter.uniform(1.5, 2.5))
    pigment += painter.uniform(0, 0.35) * network * compute_soft_mask(painter.sample_noise(2.5), 1)
    pigment += painter.draw_ellipses(
        painter.sample_log_uniform(1, 500), painter.sample_log_uniform(1, 4), patch
    ) * painter.uniform(0, 1)
    red = painter.uniform(0, 0.3) * (1 + 0.5 * painter.sample_noise(2)) * (patch + 0.4)
    red += painter.uniform(0, 0.25) * blur(
        painter.draw_branches(painter.choose([0, 0, 3]), 2, True), 0.9
    )
    ground = (
        painter.uniform(0.15, 0.5)
        + 0.025 * painter.sample_noise(1)
        + 0.03 * painter.sample_noise(2.5)
    )
    hairs = painter.draw_branches(painter.choose([0, 0, 2, 12]), painter.uniform(0.5, 2), False)
    layers = [
        ground + painter.sample_log_uniform(0.15, 1.5) * patch * np.maximum(pigment, 0),
        red,
        hairs,
    ]
    image = apply_stains(layers, _sample_stains(painter, MELANIN, BLOOD, (1, 1, 1)))
    scales = compute_soft_mask(
        painter.sample_noise(1.5) - painter.uniform(1, 5), 1.5
    ) * painter.uniform(0, 0.7)
    return blend(image, 235, scales) * np.float32(
        painter.uniform([0.9, 0.85, 0.9], [1.1, 1.1, 1.35])
    )


def draw_fundus(painter):
    """A round view of a tree of vessels, with small light and dark spots."""
    disc = complex(*painter.uniform(50, 174, 2))
    vessels = blur(
        painter.draw_branches(5, painter.uniform(1.5, 4), True, disc),
        painter.sample_log_uniform(0.4, 1),
    )
    distance = painter.sample_distance_field(painter.uniform(105, 150), 3, 0)
    light = 1 - 0.4 * distance**2 + 0.05 * painter.sample_noise(2) + 0.02 * painter.sample_noise(1)
    light += 0.7 * compute_soft_mask(
        1 - painter.sample_distance_field(13, 0, 0.05, (disc.real, disc.imag)), 2
    )
    spots = painter.draw_ellipses(
        painter.sample_log_uniform(1, 400),
        painter.sample_log_uniform(0.6, 3),
        painter.sample_noise(2),
    ) * painter.normal(0, 0.5)
    colour = np.float32(painter.uniform([130, 60, 10], [240, 140, 90]))
    shade = 1 + (spots - painter.uniform(0.3, 0.6) * vessels)[..., None] * np.float32([0.5, 1, 1])
    return (light * compute_soft_mask(1 - distance, 60))[..., None] * colour * shade


def draw_cross_section(painter):
    """A slice through a body: a wall, folded or hollow organs, bones and masses, on black."""
    size = painter.uniform(60, 125)
    body = painter.sample_distance_field(size, 5, 0.04)
    image = painter.uniform(0.25, 0.7) + painter.uniform(0.01, 0.08) * painter.sample_noise(
        painter.uniform(1, 2)
    )
    folds = painter.sample_noise(
        "band", painter.sample_log_uniform(0.7, 2.5)
    ) + 0.5 * painter.sample_noise(2)
    image += painter.uniform(-0.25, 0.25) * compute_soft_mask(
        folds + 6 * (body - 0.8), painter.sample_log_uniform(0.7, 4)
    )
    if painter.sample_bernoulli(0.5):
        air = painter.uniform(0, 0.25) + 0.03 * painter.sample_noise(1)
        air += (
            painter.sample_bernoulli(0.7)
            * 0.5
            * painter.draw_branches(4, 2, True)
            * compute_soft_mask(painter.sample_noise("band"), 1)
        )
        hollow = painter.sample_distance_field(
            size * 0.45, 4, 0.15, (IMAGE_SIZE / 2 - size * 0.42, IMAGE_SIZE / 2)
        )
        hollow = np.minimum(hollow, hollow[:, ::-1] + 0.15 * painter.sample_noise(2.5))
        image = blend(image, air, compute_soft_mask(1 - hollow, 30))
    for _ in range(painter.choose([1, 2, 4, 7])):
        organ = painter.sample_distance_field(
            size * painter.sample_log_uniform(0.06, 0.4), size / 3, 0.3
        )
        tone = painter.uniform(0, 1) + painter.uniform(0, 0.12) * painter.sample_noise(
            painter.uniform(1, 2)
        )
        image = blend(
            image, tone, compute_soft_mask(1 - organ, painter.sample_log_uniform(1.5, 15))
        )
    for depth in (0.85, 0.95):
        wall = compute_soft_mask(painter.uniform(0.01, 0.06) - np.abs(body - depth), 60)
        gaps = compute_soft_mask(painter.sample_noise("band", 2) + painter.uniform(-0.5, 3), 4)
        image = blend(image, painter.uniform(0, 1), wall * gaps)
    image = _convert_to_rgb(
        image * compute_soft_mask(1 - body, 50)
        + painter.sample_log_uniform(0.01, 0.2) * painter.sample_bernoulli(0.5)
    )
    if painter.sample_bernoulli(0.25):  # Three sequences as three colours.
        image = 255 * (np.maximum(image, 0) / 255) ** np.float32(painter.uniform(0.7, 1.6, 3))
        image *= 1 + painter.sample_noise(2)[..., None] * np.float32(painter.normal(0, 0.1, 3))
    return image


def draw_radiograph(painter):
    """Translucent bodies, ribs and strands that add up."""
    image = 0.1 * painter.sample_noise(2.5) + 0.02 * painter.sample_noise(
        1, 1, painter.sample_log_uniform(1, 4)
    )
    for _ in range(5):
        bulk = np.sqrt(
            np.maximum(
                1 - painter.sample_distance_field(painter.sample_log_uniform(25, 130), 50) ** 2, 0
            )
        )
        image += painter.normal(0.1, 0.25) * bulk ** painter.uniform(0.3, 1.5)
    for _ in range(2):
        ribs = np.sin(painter.sample_distance_field(painter.uniform(3, 7), 150, 0.3))
        image += (
            painter.uniform(0, 0.12)
            * compute_soft_mask(ribs, 4)
            * compute_soft_mask(painter.sample_noise(3), 1)
        )
    image += painter.uniform(0, 0.15) * blur(painter.draw_branches(4, 3, True), 1.3)
    return _convert_to_rgb(image - image.mean() + painter.uniform(0.35, 0.6))


def draw_ultrasound(painter):
    """Speckled layers, and a dark mass that casts a shadow or a glow."""
    image = painter.uniform(0.2, 0.6) * painter.sample_noise(
        1.5, 1, painter.sample_log_uniform(2, 8), painter.normal(0, 0.1)
    )
    image = np.exp(painter.warp(image, 10) - Y / painter.uniform(100, 600))
    mass = compute_soft_mask(
        1 - painter.sample_distance_field(painter.sample_log_uniform(12, 75), 30, 0.35),
        painter.sample_log_uniform(2, 25),
    ) * painter.sample_bernoulli(0.8)
    image *= 1 - painter.uniform(0.5, 0.97) * mass
    image *= np.exp(painter.normal(-0.002, 0.006) * np.minimum(np.cumsum(mass, axis=0), 90))
    speckle = painter.sample_noise(
        0, painter.sample_log_uniform(1, 1.8), painter.uniform(1.5, 4), 0
    )
    image *= painter.uniform(0.35, 0.65) * (1 + painter.uniform(0.08, 0.3) * speckle)
    if painter.sample_bernoulli(0.3):
        image *= compute_soft_mask(Y + 30 - np.abs(X - IMAGE_SIZE / 2) * painter.uniform(1, 1.8), 1)
    return _convert_to_rgb(image)


def draw_collage(painter):
    """Shaded, textured shapes that hide one another, as the things in a photograph do."""
    saturation = painter.uniform(0, 60)

    def sample_texture():
        texture = painter.sample_noise(
            painter.choose([0.5, 1, 1.5, 2, "band"]),
            painter.sample_log_uniform(0.6, 3),
            painter.sample_log_uniform(1, 5),
        )
        if painter.sample_bernoulli(0.3):
            texture = 2 * compute_soft_mask(texture + painter.normal(), 5)
        shade = 1 + painter.sample_log_uniform(0.02, 0.4) * texture + 0.15 * painter.sample_noise(3)
        return shade[..., None] * np.float32(
            painter.uniform(30, 230) + painter.normal(0, saturation, 3)
        )

    image = sample_texture()
    for _ in range(painter.choose([2, 4, 7])):
        if painter.sample_bernoulli(0.4):
            size = painter.sample_log_uniform(2, 25)
            mask = compute_soft_mask(
                painter.draw_ellipses(4000 / size**2, size, painter.sample_noise(2) + 0.5) - 0.1, 6
            )
        elif painter.sample_bernoulli(0.5):
            corners = painter.uniform(0, IMAGE_SIZE, 2) + painter.normal(
                0, 60, (painter.choose([3, 4, 6]), 2)
            )
            canvas = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
            mask = cv2.fillPoly(canvas, [corners.astype(np.int32)], 255, cv2.LINE_AA) / 255
        else:
            mask = compute_soft_mask(
                1 - painter.sample_distance_field(painter.sample_log_uniform(15, 90), 60, 0.3),
                painter.sample_log_uniform(5, 60),
            )
        mask = mask.astype(np.float32)
        image *= 1 - painter.uniform(0, 0.6) * blur(mask, 3)[..., None]
        image = blend(image, sample_texture(), mask)
    return image


# Each with its fraction of the drawn images.
DRAWINGS = {
    draw_tissue: 0.28,
    draw_smear: 0.1,
    draw_skin: 0.13,
    draw_fundus: 0.04,
    draw_cross_section: 0.19,
    draw_radiograph: 0.05,
    draw_ultrasound: 0.09,
    draw_collage: 0.12,
}
