"""`qc`: a check of a cohort before any training. docs/qc.md gives the rules."""
