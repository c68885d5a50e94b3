"""Random fields and shapes, from which the pool's images are composed."""

from functools import cache

import cv2
import numpy as np

IMAGE_SIZE = 224
Y, X = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE].astype(np.float32)
_TEXTURE_SIZE = 512


@cache
def _make_noise_texture(kind):
    """Seamless noise. A kind is the slope of its spectrum, or "band" for one wavelength of 16 px."""
    frequency = np.hypot(np.fft.fftfreq(_TEXTURE_SIZE)[:, None], np.fft.rfftfreq(_TEXTURE_SIZE))
    if kind == "band":
        gain = np.exp(-(((frequency - 1 / 16) / 0.014) ** 2))
    else:
        gain = (frequency + 2 / _TEXTURE_SIZE) ** -kind
    white = np.random.default_rng(0).normal(size=(_TEXTURE_SIZE, _TEXTURE_SIZE))
    sheet = np.fft.irfft2(np.fft.rfft2(white) * gain)
    return (sheet / sheet.std()).astype(np.float32)


class RandomPainter:
    """Draws with one random stream. Fields are SIDE × SIDE; masks go from 0 to 1."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.uniform, self.normal = self.random.uniform, self.random.normal

    def sample_bernoulli(self, probability):
        return self.random.random() < probability

    def sample_log_uniform(self, low, high):
        return float(np.exp(self.uniform(np.log(low), np.log(high))))

    def choose(self, items):
        return items[self.random.integers(len(items))]

    def sample_noise(self, kind, zoom=1.0, stretch=1.0, angle=None):
        """Sample a patch of a cached texture, since one FFT per field would dominate the time."""
        angle = self.uniform(0, 2 * np.pi) if angle is None else angle
        cos, sin = np.cos(angle) / zoom, np.sin(angle) / zoom
        left, top = self.uniform(0, _TEXTURE_SIZE, 2)
        field = cv2.warpAffine(
            _make_noise_texture(kind if kind == "band" else round(kind * 2) / 2),
            np.array([[cos / stretch, sin / stretch, left], [-sin, cos, top]]),
            (IMAGE_SIZE, IMAGE_SIZE),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_WRAP,
        )
        mean, std = cv2.meanStdDev(field)
        return (field - mean.item()) / (std.item() + 1e-6)

    def warp(self, image, max_displacement):
        amount = self.uniform(0, max_displacement)
        x, y = (axis + amount * self.sample_noise(2.5, 1.5) for axis in (X, Y))
        return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)

    def sample_distance_field(
        self, radius, centre_std, rough=0.1, centre=(IMAGE_SIZE / 2, IMAGE_SIZE / 2)
    ):
        """Below 1 inside a ragged ellipse, whose middle is displaced from `centre`."""
        x, y = X - self.normal(centre[0], centre_std), Y - self.normal(centre[1], centre_std)
        angle, squeeze = self.uniform(0, np.pi), self.sample_log_uniform(0.75, 1.33)
        cos, sin = float(np.cos(angle)) / radius, float(np.sin(angle)) / radius
        distance = cv2.magnitude((x * cos + y * sin) * squeeze, (y * cos - x * sin) / squeeze)
        return distance + self.uniform(0, rough) * self.sample_noise(self.uniform(1.5, 3))

    def draw_ellipses(self, count, radius, density, flow=None):
        """Ellipses that gather where `density` is high, and lie along `flow`."""
        canvas = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        coordinates = self.random.integers(IMAGE_SIZE, size=(int(count) + 1, 2))
        coordinates = coordinates[
            density[coordinates[:, 1], coordinates[:, 0]] > self.random.random(len(coordinates))
        ]
        variety, slender = self.uniform(0.05, 0.4), self.uniform(1, 2.2)
        sizes = 16 * radius * np.exp(self.normal(0, variety, (len(coordinates), 2))) * [slender, 1]
        tones = self.uniform(self.uniform(60, 200), 255, len(coordinates))
        turns = self.normal(0, 180 if flow is None else 20, len(coordinates))
        for (x, y), axes, tone, turn in zip(
            coordinates.tolist(), sizes.astype(int).tolist(), tones, turns, strict=True
        ):
            turn += 0 if flow is None else 60 * float(flow[y, x])
            cv2.ellipse(canvas, (16 * x, 16 * y), axes, turn, 0, 360, tone, -1, cv2.LINE_AA, 4)
        return canvas * np.float32(1 / 255)

    def draw_branches(self, roots, width, forks, start=None):
        """Wandering lines that fork and thin out: vessels or, with no forks, hairs."""
        canvas = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        tips = [
            (start or complex(*self.uniform(0, IMAGE_SIZE, 2)), self.uniform(0, 2 * np.pi), width)
            for _ in range(roots)
        ]
        for _ in range(60):
            if not tips:
                break
            origin, angle, thick = tips.pop(0)
            angles = angle + np.cumsum(self.normal(0, 0.22, 8 if forks else 30))
            path = origin + np.cumsum(5 * np.exp(1j * angles))
            points = np.stack([path.real, path.imag], 1).astype(np.int32)
            points = np.vstack([[int(origin.real), int(origin.imag)], points]).astype(np.int32)
            tone = 255 * min(thick, 1)
            cv2.polylines(canvas, [points], False, tone, max(round(thick), 1), cv2.LINE_AA)
            if forks and thick > 0.5:
                tips += [
                    (path[-1], angles[-1] + self.normal(0, turn), thick * width_ratio)
                    for turn, width_ratio in ((0.2, 0.8), (0.9, 0.55))
                ]
        return canvas * np.float32(1 / 255)


def compute_soft_mask(field, sharpness):
    """A mask of where a field is above 0."""
    return np.clip(field * sharpness + 0.5, 0, 1)


def blur(image, sigma):
    return cv2.GaussianBlur(image, (0, 0), sigma)


def blend(ground, paint, mask):
    return ground + (paint - ground) * (mask[..., None] if ground.ndim == 3 else mask)


def apply_stains(densities, stains):
    """Light through layers of dye, by Beer and Lambert."""
    return 255 * cv2.exp(-cv2.transform(cv2.merge(densities), np.float32(stains).T))
