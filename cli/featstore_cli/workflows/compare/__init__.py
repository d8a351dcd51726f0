"""The paper's comparison of methods. docs/compare.md is the guide."""

from featstore_cli.workflows.compare.experiment import compare
from featstore_heads.comparison.models import compare_models
from featstore_heads.comparison.table import Comparison

__all__ = ["Comparison", "compare", "compare_models"]
