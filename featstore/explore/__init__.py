"""Looking into stores: similar locations, and a check of a cohort. No slide file is read here."""

from typing import TYPE_CHECKING, Any

from featstore.explore.searching import Hit, Searcher, SearchResult, search

if TYPE_CHECKING:
    from featstore.explore.quality.job import QcResult, qc

__all__ = ["Hit", "QcResult", "SearchResult", "Searcher", "qc", "search"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a search does not wait for scikit-learn.
    if name in __all__:
        from featstore.explore.quality import job

        return getattr(job, name)
    raise AttributeError(f"module 'featstore.explore' has no attribute {name!r}")
