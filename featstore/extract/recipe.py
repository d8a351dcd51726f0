"""Encoders and stain together: all that decides what a patch's embedding is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from featstore.encoders.resnet import INPUT_MEAN, INPUT_STD, WIDTH
from featstore.encoders.weights import DEFAULT_ENCODER, Encoder, EncoderChoice, load_encoders
from featstore.pixels import settings
from featstore.pixels.canvas import PIXEL_RULE
from featstore.pixels.grid import PATCH_PX
from featstore.pixels.settings import PathLike, StainChoice
from featstore.store import FeatureSpace
from featstore.store.records import Pretraining
from featstore.store.space import ScaleChoice, ScaleSpace, scale_mpp


@dataclass(frozen=True)
class Recipe:
    encoders: dict[str, Encoder]
    stain: StainChoice
    precision: str = "auto"

    @property
    def scales(self) -> list[str]:
        return list(self.encoders)

    @property
    def pretraining(self) -> dict[str, Pretraining]:
        return _pretraining(self.encoders)

    @property
    def space(self) -> FeatureSpace:
        scales = {
            scale: ScaleSpace(
                mpp=scale_mpp(scale),
                patch_px=PATCH_PX,
                dim=WIDTH,
                encoder=e.name,
                weights=e.digest,
                int8_ranges=e.int8_ranges,
            )
            for scale, e in self.encoders.items()
        }
        return FeatureSpace(
            scales=scales,
            pixel_rule=PIXEL_RULE,
            input_mean=INPUT_MEAN,
            input_std=INPUT_STD,
            stain=self.stain.method,
            stain_target=self.stain.target,
            numbers="int8" if self.precision == "int8" else "float",
        )

    def with_ranges(self, ranges: Mapping[str, dict[str, float] | None]) -> "Recipe":
        encoders = {s: replace(e, int8_ranges=ranges[s]) for s, e in self.encoders.items()}
        return replace(self, encoders=encoders)


def choose_recipe(
    scales: ScaleChoice = settings.SCALES,
    encoder: EncoderChoice = DEFAULT_ENCODER,
    stain: str | None = None,
    stain_target: PathLike | None = None,
    precision: str = "auto",
) -> Recipe:
    settings.require_one_of("precision", precision, ("auto", "float32", "int8"))
    encoders = load_encoders(encoder, settings.choose_scales(scales))
    trained = _pretraining(encoders).values()
    return Recipe(encoders, settings.stain_for(stain, stain_target, trained), precision)


def _pretraining(encoders: dict[str, Encoder]) -> dict[str, Pretraining]:
    return {scale: e.pretraining for scale, e in encoders.items() if e.pretraining}
