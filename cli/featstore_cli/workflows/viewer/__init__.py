"""`view`: a local web page that goes from a cohort's scores to the tissue. See docs/viewer.md."""

from featstore_cli.workflows.viewer.server import Viewer, view

__all__ = ["Viewer", "view"]
