"""The heads. Each is imported only when chosen, since torch and scikit-learn load slowly."""

from typing import Any

from featstore.errors import SettingsError
from featstore_heads.trainers.blend import Blend
from featstore_heads.trainers.interface import Head
from featstore_heads.trainers.linear import Linear

BUILT_IN = ("blend", "mlp", "linear", "attention")


def choose_head(head: Any, preset: str | None = None, epochs: int | None = None) -> Head:
    """A head from its name, a scikit-learn classifier, or an object that is already one.

    `None` is the blend, or the MLP if a preset or a number of epochs is given.
    """
    if head is None:
        head = "blend" if preset is None and epochs is None else "mlp"
    if preset not in (None, "paper"):
        raise SettingsError(f"There is no preset {preset!r}. The only one is paper.")
    if preset and head != "mlp":
        raise SettingsError("--preset paper is the recipe of the mlp head. Leave out one of them.")
    if epochs is not None and head not in ("mlp", "attention"):
        raise SettingsError("--epochs applies to the mlp and attention heads. Leave it out.")
    length: dict[str, Any] = {} if epochs is None else {"epochs": epochs}
    if head == "blend":
        return Blend()
    if head == "linear":
        return Linear()
    if preset:
        from featstore_heads.trainers.paper import PaperMlp

        return PaperMlp(**length)
    if head == "mlp":
        from featstore_heads.trainers.mlp import Mlp

        return Mlp(**length)
    if head == "attention":
        from featstore_heads.trainers.attention import Attention

        return Attention(**length)
    if not isinstance(head, type):
        if isinstance(head, Head):
            return head
        if _is_classifier(head):
            from featstore_heads.trainers.estimator import Estimator

            return Estimator(head)
    raise SettingsError(
        f"{head!r} is not a head. Give one of {', '.join(BUILT_IN)}, an instance of a scikit-learn "
        "classifier, or an object with `name`, `fit` and `load`."
    )


def _is_classifier(candidate: Any) -> bool:
    from sklearn.base import is_classifier

    return hasattr(candidate, "get_params") and is_classifier(candidate)
