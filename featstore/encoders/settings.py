"""How a patch reaches a model, and how the model's output becomes a vector."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat

from featstore.store.space import Interpolation, Pooling, Recipe, Rgb
from featstore.units import PatchPixels
from featstore.validated import Frozen

MAX_SIDE = 2048


def _three_numbers(value: Any) -> Any:
    """Text may list them, and one stands for all three channels."""
    parts = value.replace(",", " ").split() if isinstance(value, str) else value
    parts = [parts] if isinstance(parts, int | float) else list(parts)
    return parts * 3 if len(parts) == 1 else parts


_Side = Annotated[PatchPixels, Field(ge=16, le=MAX_SIDE)]
_Deviations = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class EncoderSettings(Frozen):
    """The fields of a `Recipe` that a user may override. `None` leaves one as it is."""

    model_config = ConfigDict(extra="forbid")

    patch_px: _Side | None = None
    resize_px: _Side | None = None
    interpolation: Interpolation | None = None
    crop_px: _Side | None = None
    input_mean: Annotated[Rgb, BeforeValidator(_three_numbers)] | None = None
    input_std: Annotated[_Deviations, BeforeValidator(_three_numbers)] | None = None
    pooling: Pooling | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """Those that give this recipe, whatever the model's own are."""
        values = recipe.model_dump(include=set(cls.model_fields))
        resize = recipe.resize_px or recipe.patch_px
        return cls.model_validate(
            values | {"resize_px": resize, "crop_px": recipe.crop_px or resize}
        )

    def over(self, defaults: "EncoderSettings") -> "EncoderSettings":
        return defaults.model_copy(update=self.model_dump(exclude_none=True))

    def simplified(self) -> "EncoderSettings":
        """Without a resize or crop that changes nothing, so that equal recipes read alike."""
        resize = None if self.resize_px == self.patch_px else self.resize_px
        changes = {
            "resize_px": resize,
            "interpolation": resize and (self.interpolation or "bilinear"),
            "crop_px": None if self.crop_px == (resize or self.patch_px) else self.crop_px,
        }
        return self.model_copy(update=changes)

    @property
    def input_px(self) -> PatchPixels:
        """The side of the image that the model gets."""
        side = self.crop_px or self.resize_px or self.patch_px
        assert side is not None
        return side
