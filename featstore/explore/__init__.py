"""Looking into stores: similar locations, and a check of a cohort. No slide file is read here."""

from featstore.explore.searching import Hit, Searcher, SearchResult, search

__all__ = ["Hit", "SearchResult", "Searcher", "search"]
