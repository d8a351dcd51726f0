"""The report: one page that needs no network and runs no script."""

from featstore_heads.report.page import training_report, validation_report

__all__ = ["training_report", "validation_report"]
