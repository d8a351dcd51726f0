"""From slides to a store."""

from featstore.extract.benchmarking import benchmark
from featstore.extract.job import extract
from featstore.extract.like import check_probe
from featstore.extract.preview import preview
from featstore.extract.progress import Progress, Summary

__all__ = ["Progress", "Summary", "benchmark", "check_probe", "extract", "preview"]
