"""CleanVision's two duplicate checks on a folder. Saves its sets of copies as JSON."""

import json
import sys
from pathlib import Path

from cleanvision import Imagelab  # type: ignore[import-not-found]

if __name__ == "__main__":
    folder, out = sys.argv[1:]
    checks = "exact_duplicates", "near_duplicates"
    lab = Imagelab(data_path=folder)
    lab.find_issues(issue_types={check: {} for check in checks}, verbose=False)
    Path(out).write_text(
        json.dumps([paths for check in checks for paths in lab.info[check]["sets"]])
    )
