"""timm's `auto_augment` strings. A strength is timm's magnitude divided by ten."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dali_pipes.errors import OptionError, listing
from dali_pipes.sampling import BatchRng
from dali_pipes.transforms.arguments import Fill, Interpolation
from dali_pipes.transforms.auto_augment.base import Operation, Picks, Policy, chain_of, from_table
from dali_pipes.transforms.auto_augment.learned_tables import TABLES

_ENHANCERS = {
    "Color": "saturation",
    "Contrast": "contrast",
    "Brightness": "brightness",
    "Sharpness": "sharpness",
}
_GEOMETRIC = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
_GRADED = ("Posterize", "Solarize", *_ENHANCERS)
_ALL = ("AutoContrast", "Equalize", "Invert", "SolarizeAdd", *_GRADED, *_GEOMETRIC)
_THREE = ("Solarize", "Desaturate", "Blur")
#: The sets that `rand-t...` chooses from without replacement, with each operation's weight.
_WEIGHTED: dict[str, dict[str, float]] = {
    "weights": {
        **dict.fromkeys(_ALL, 0.05),
        **dict.fromkeys(("Color", "Sharpness", "AutoContrast"), 0.25),
        **dict(zip(_GEOMETRIC, (3, 2, 2, 1, 1), strict=True)),
    },
    "3aw": {
        **dict.fromkeys(("Posterize", "AutoContrast", "Equalize", "Invert", *_ENHANCERS), 1),
        **dict.fromkeys(_THREE, 6),
        **dict(zip(_GEOMETRIC, (3, 2, 2), strict=False)),
    },
}
_TABLES = {
    **dict.fromkeys(("original", "originalr"), TABLES["imagenet"]),
    **dict.fromkeys(("v0", "v0r"), TABLES["v0"]),
    "3a": [[("Solarize", 1.0, 5)], [("Desaturate", 1.0, 10)], [("Blur", 1.0, 10)]],
}
#: Each family's settings, with their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "rand": {"m": 10, "n": 2, "p": 0.5, "mstd": 0.0, "mmax": 10, "inc": 0, "t": ""},
    "augmix": {"m": 3, "w": 3, "d": -1, "a": 1.0, "mstd": math.inf, "b": 0},
    **{name: {"mstd": 0.0} for name in _TABLES},
}


def _space(increasing: bool, shift: float) -> dict[str, Operation]:
    """`increasing` makes every operation grow with its strength, which timm's first ones do not."""

    def graded(strength: np.ndarray, top: int) -> np.ndarray:
        steps = np.floor(strength * top)
        return top - steps if increasing else steps

    def factor(strength: np.ndarray, sign: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return np.maximum(1 + sign * strength * 0.9, 0.1) if increasing else strength * 1.8 + 0.1

    return {
        "AutoContrast": Operation("autocontrast"),
        "Equalize": Operation("equalize"),
        "Invert": Operation("solarize"),
        "Posterize": Operation("posterize", lambda strength, *_: graded(strength, 4)),
        "Solarize": Operation("solarize", lambda strength, *_: graded(strength.clip(0, 1), 256)),
        "SolarizeAdd": Operation(
            "solarize_add", lambda strength, *_: np.floor(strength * 110).clip(0, 128)
        ),
        **{name: Operation(kernel, factor) for name, kernel in _ENHANCERS.items()},
        "Rotate": Operation("rotate", lambda strength, sign, _: sign * strength * 30),
        "ShearX": Operation("shear_x", lambda strength, sign, _: sign * strength * 0.3),
        "ShearY": Operation("shear_y", lambda strength, sign, _: sign * strength * 0.3),
        "TranslateX": Operation(
            "shift_x", lambda strength, sign, sizes: sign * strength * shift * sizes[:, 1]
        ),
        "TranslateY": Operation(
            "shift_y", lambda strength, sign, sizes: sign * strength * shift * sizes[:, 0]
        ),
        "Desaturate": Operation(
            "saturation", lambda strength, *_: np.interp(strength, (0, 1), (0.5, 0))
        ),
        "Blur": Operation("blur", lambda strength, *_: np.interp(strength, (0, 1), (0.1, 2))),
    }


@dataclass(frozen=True)
class TimmPolicy(Policy):
    """The policy that a string such as `rand-m9-mstd0.5-inc1` or `augmix-m5-w4` names."""

    config: str
    interpolation: Interpolation
    fill: Fill

    def __post_init__(self) -> None:
        self._check()
        settings = self._settings
        weighted = _WEIGHTED.get(settings.get("t", ""))
        if settings.get("t", "") not in ("", "3a", *_WEIGHTED):
            raise self._unreadable(f"the set {settings['t']!r} is not 3a, 3aw or weights")
        if weighted and settings["n"] > len(weighted):
            raise self._unreadable(f"n is more than the set's {len(weighted)} operations")
        if 0 in (settings.get("w"), settings.get("a")):
            raise self._unreadable("w and a must be positive")

    @property
    def _family(self) -> str:
        return self.config.partition("-")[0]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        if self._family not in _SETTINGS:
            raise self._unreadable(f"it starts with none of {listing(_SETTINGS)}")
        settings = dict(_SETTINGS[self._family])
        for section in self.config.split("-")[1:]:
            found = re.fullmatch(r"(t)(.+)", section) or re.fullmatch(
                r"([a-z]+)(\d+\.?\d*)", section
            )
            key, value = found.groups() if found else ("", "")
            try:
                settings[key] = type(settings[key])(value)
            except (KeyError, ValueError):
                known = listing(settings)
                raise self._unreadable(
                    f"{section!r} is not one of {known} with its value"
                ) from None
        if self._family == "rand" and settings["mstd"] > 100:
            settings["mstd"] = math.inf
        return settings

    def _unreadable(self, cause: str) -> OptionError:
        return OptionError(f"auto_augment={self.config!r} cannot be translated: {cause}.")

    @property
    def _operations(self) -> Mapping[str, Operation]:
        family, settings = self._family, self._settings
        if family == "augmix":
            space, names = _space(True, 0.3), ["AutoContrast", "Equalize", *_GRADED, *_GEOMETRIC]
        elif family == "rand":
            space = _space(bool(settings["inc"] or settings["t"]), 0.45)
            names = list(_WEIGHTED.get(settings["t"], _THREE if settings["t"] else _ALL))
        else:
            space = _space(False, 0.45)
            names = sorted({name for row in _TABLES[family] for name, _, _ in row})
            if family.endswith("r"):
                space["Posterize"] = _space(True, 0)["Posterize"]
            elif family == "original":
                space["Posterize"] = Operation(
                    "posterize", lambda strength, *_: np.floor(strength * 4) + 4
                )
            elif family == "3a":  # `_pick` has made the strength a radius
                space["Blur"] = Operation("blur", lambda strength, *_: strength)
        return {name: space[name] for name in names}

    @cached_property
    def _names(self) -> list[str]:
        return list(self._operations)

    @property
    def _depth(self) -> int:
        if self._family == "augmix":
            return int(self._settings["d"]) if self._settings["d"] > 0 else 3
        return int(self._settings["n"]) if self._family == "rand" else len(_TABLES[self._family][0])

    def _blend(self) -> tuple[int, float] | None:
        # `b1` only changes the order in which timm adds up the same weighted sum.
        return (self._settings["w"], self._settings["a"]) if self._family == "augmix" else None

    def _pick(self, random: BatchRng) -> Picks:
        settings, names, shape = self._settings, self._names, (self._depth,)
        levels: float | np.ndarray = settings.get("m", 0)
        if self._family == "augmix":
            indices = chain_of(random, len(names), settings["d"])
        elif self._family == "rand":
            if weights := _WEIGHTED.get(settings["t"]):  # exponential clocks; the first to ring win
                clocks = -np.log(random.uniform(shape=(len(names),))) / list(weights.values())
                indices = clocks.argsort(1)[:, : self._depth]
            else:
                indices = random.integers(0, len(names), shape)
            indices = np.where(random.chance(settings["p"], shape), indices, -1)
        else:
            indices, levels = from_table(random, _TABLES[self._family], names)
        if settings["mstd"] == math.inf:
            noisy = random.uniform(0, levels, shape)
        else:
            noisy = random.normal(levels, settings["mstd"], shape)
        strengths = noisy.clip(0, settings.get("mmax") or 10) / 10
        if self._family == "3a":
            radii = random.uniform(0.1, 2 * strengths, shape)
            strengths = np.where(indices == names.index("Blur"), radii, strengths)
        return Picks(indices, strengths)
