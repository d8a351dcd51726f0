"""What would shorten a job, from where its time went."""

from collections.abc import Mapping

_FED = 0.7  # encoders that are busy for this share of the time are the limit
_TOO_SHORT = 5.0  # seconds
_ENCODING = "Encoding is the limit."


def advice(stages: Mapping[str, float], seconds: float, streams: int, gpu: bool) -> str | None:
    """`seconds` is the time spent on slides, in which `streams` threads could encode."""
    if seconds < _TOO_SHORT or not stages["encoding"]:
        return None
    busy = stages["encoding"] / (seconds * streams)
    if busy >= _FED:
        more = "More GPUs" if gpu else "A GPU, more cores or fewer --scales"
        return f"{_ENCODING} {more} would help."
    helps = {
        "reading": "Slides on a local disk, more cores, or more --workers would help.",
        "stain": "More cores would help, and --stain vahadane is far quicker than staintools.",
        "writing": "A store on a faster disk or a nearer server would help.",
    }
    stage = max(helps, key=lambda name: stages[name])
    if stages[stage] < 0.4 * (1 - busy) * seconds:
        return "The encoders mostly waited for workers to start, for other jobs or for the CPU."
    return f"The encoders were busy {busy:.0%} of the time; {stage} took longest. {helps[stage]}"


def with_dense(given: str | None) -> str | None:
    """The advice for a job whose patches overlap, and that could be dense."""
    if given and given.startswith(_ENCODING):
        return f"{given} So would --dense, in a new store."
    return given
