"""Renders synthetic chest radiographs.

x runs from -1 (the patient's right) to 1, and y from -1 (the neck) to 1.
"""

from functools import cache

import cv2
import numpy as np

IMAGE_SIZE = 320
_Y, _X = np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j].astype(np.float32)
_ABS_X = np.abs(_X)


def render_frontal(severity: float, rng: np.random.Generator) -> np.ndarray:
    """Return a frontal view: uint8, of shape (IMAGE_SIZE, IMAGE_SIZE).

    A higher `severity` (standard normal) widens the heart and adds patchy lung opacity, starting at the bases.
    """
    tissue, lungs, bones = _render_chest()
    level = float(np.clip((severity + 2.7) / 5.4, 0, 1))
    heart_width = 0.2 + 0.2 * level
    heart = _smooth_step(
        1 - np.hypot((_X - 0.1 - 0.16 * (_Y - 0.25)) / heart_width, (_Y - 0.27) / (0.27 + 0.08 * level)), 0.09
    )
    patches = 1 + 0.22 * _sample_noise(9, rng) + 0.1 * _sample_noise(30, rng)
    opacity = np.clip(level**1.5 * patches * (0.8 + 0.4 * _Y), 0, 0.92)
    air = lungs * (1 - heart) * (1 - opacity) * (1 - 0.3 * _render_vessels(int(rng.integers(8))))
    return _simulate_exposure(tissue + 0.1 * heart * lungs - 0.47 * air + bones, rng)


def render_lateral(rng: np.random.Generator) -> np.ndarray:
    """Return a lateral view: uint8, of shape (IMAGE_SIZE, IMAGE_SIZE). It carries no severity."""
    body = _smooth_step(0.66 - np.abs(_X + 0.08 * _Y**2), 0.05) * (0.62 + 0.1 * _Y)
    lung = _smooth_step(1 - np.hypot(_X / 0.52, _Y / 0.72), 0.1) * _smooth_step(0.45 + 0.3 * _X - _Y, 0.04)
    heart = _smooth_step(1 - np.hypot((_X + 0.25) / 0.27, (_Y - 0.22) / 0.27), 0.15)
    spine = _smooth_step(0.07 - np.abs(_X - 0.4 + 0.2 * _Y**2), 0.02) * (0.12 + 0.03 * np.sin(55 * _Y))
    return _simulate_exposure(body - 0.36 * lung * (1 - heart) + spine, rng)


def _smooth_step(signed_distance: np.ndarray, softness: float) -> np.ndarray:
    """Return a mask that rises smoothly from 0 to 1 where `signed_distance` turns positive."""
    return 0.5 + 0.5 * np.tanh(signed_distance / softness)


def _sample_noise(grid_size: int, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.standard_normal((grid_size, grid_size), dtype=np.float32)
    return cv2.resize(coarse, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)


def _simulate_exposure(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `density` as a uint8 image, with a random rotation, zoom, shift, exposure and noise."""
    transform = cv2.getRotationMatrix2D((IMAGE_SIZE / 2, IMAGE_SIZE / 2), rng.normal(0, 1.5), rng.uniform(1.0, 1.08))
    transform[:, 2] = transform[:, 2] + rng.normal(0, 3, 2)
    image = cv2.warpAffine(density, transform, (IMAGE_SIZE, IMAGE_SIZE), borderMode=cv2.BORDER_REPLICATE)
    image = image * rng.uniform(0.97, 1.03) + 0.008 * _sample_noise(IMAGE_SIZE // 2, rng)
    return (255 * np.clip(image, 0, 1)).astype(np.uint8)


def _render_polyline(canvas: np.ndarray, x: np.ndarray, y: np.ndarray, thickness: int) -> np.ndarray:
    points = ((np.stack([x, y], axis=1) + 1) * IMAGE_SIZE / 2 * 16).astype(np.int32)
    return cv2.polylines(canvas, [points], False, 1.0, thickness, shift=4)


@cache
def _render_chest() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the soft-tissue density, the lung mask and the bone density."""
    shoulders = _smooth_step(_Y + 0.93 - 0.2 * _ABS_X + 0.3 * np.exp(-((_X / 0.24) ** 2)), 0.05)
    flanks = _smooth_step(0.88 - 0.04 * _Y + 0.5 * np.exp(-(((_Y + 0.6) / 0.22) ** 2)) - _ABS_X, 0.06)
    tissue = 0.04 + shoulders * flanks * (0.58 - 0.2 * _ABS_X**3 + 0.17 * _smooth_step(_Y - 0.3, 0.5))
    tissue -= 0.13 * _smooth_step(0.03 - _ABS_X, 0.015) * _smooth_step(-0.3 - _Y, 0.08)  # trachea
    tissue -= 0.16 * _smooth_step(1 - np.hypot((_X - 0.42) / 0.15, (_Y - 0.73) / 0.07), 0.4)  # stomach
    wall = 0.76 * np.clip(1 - np.clip((0.55 - _Y) / 1.33, 0, 1) ** 2.8, 0, 1) ** 0.5
    dome = np.where(_X < 0, 0.47, 0.54).astype(np.float32) + 1.3 * (_ABS_X - 0.33) ** 2
    arch = 0.075 * np.exp(-(((_Y + 0.27) / 0.09) ** 2)) * (_X > 0)
    lungs = (
        _smooth_step(wall - _ABS_X, 0.035)
        * _smooth_step(dome - _Y, 0.02)
        * _smooth_step(_ABS_X - 0.125 - 0.03 * _Y - arch, 0.035)
    )
    return tissue, lungs, _render_bones() * (1 - 0.7 * _smooth_step(_Y - 0.55, 0.15))


def _render_bones() -> np.ndarray:
    bones = 0.1 * _smooth_step(0.075 - _ABS_X, 0.02) * (0.6 + 0.4 * _smooth_step(np.sin(52 * _Y) + 0.8, 0.3))
    position = np.linspace(0, 1, 40)
    for side in (-1, 1):
        for rib, rib_width in enumerate((0.36, 0.52, 0.62, 0.69, 0.73, 0.76, 0.77, 0.78, 0.78, 0.77)):
            top = -0.73 + 0.135 * rib
            x, y = 0.07 + (rib_width - 0.07) * np.sin(position * np.pi / 2), top - 0.14 * position + 0.34 * position**2
            bones += 0.085 * _render_polyline(np.zeros_like(bones), side * x, y, 7)
            x, y = rib_width - 0.55 * rib_width * position**2, top + 0.2 + 0.24 * position
            bones += 0.035 * _render_polyline(np.zeros_like(bones), side * x, y, 7)
        x, y = 0.1 + 0.68 * position, -0.55 - 0.17 * position - 0.02 * np.sin(6 * position)
        bones += 0.13 * _render_polyline(np.zeros_like(bones), side * x, y, 9)
    bones += 0.13 * _smooth_step(1 - np.hypot((_ABS_X - 0.94) / 0.12, (_Y + 0.56) / 0.13), 0.12)
    return cv2.GaussianBlur(bones, (0, 0), 1.3)


@cache
def _render_vessels(variant: int) -> np.ndarray:
    """Return the density of the pulmonary vessels, which fan out from each hilum and fade. `variant` seeds them."""
    rng = np.random.default_rng(variant)
    canvas = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.float32)
    for side in (-1, 1):
        for _ in range(34):
            heading = rng.uniform(-1.3, 1.45) + rng.normal(0, 0.2, 14).cumsum()
            x, y = (0.15 + 0.045 * np.cos(heading).cumsum(), rng.normal(-0.04, 0.06) + 0.05 * np.sin(heading).cumsum())
            _render_polyline(canvas, side * x, y, int(rng.integers(1, 3)))
    return cv2.GaussianBlur(canvas, (0, 0), 1.4) * np.exp(-2 * np.hypot(_ABS_X - 0.15, _Y)) * 1.6
