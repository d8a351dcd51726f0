"""The sample cohort's AUC from int8 features, beside that from the default arithmetic.

python -m benchmarks.int8_accuracy WORK_DIR
"""

import sys
from pathlib import Path

from benchmarks.cohort import cohort_auc

if __name__ == "__main__":
    for precision in ("auto", "int8"):
        found = cohort_auc(Path(sys.argv[1]) / precision, repeats=5, precision=precision)
        cells = (f"{own['patch']:.3f}, {own['slide']:.3f}" for own in found.values())
        print(f"| {precision} | {' | '.join(cells)} |")
