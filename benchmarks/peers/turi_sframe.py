"""turi_sframe.py ROOT OUT IMAGES raw|encoded nearest|bilinear: for Turi Create's own Python."""

import sys

import turicreate as tc  # type: ignore[import-not-found]

root, out, images, kind, resample = sys.argv[1:]
frame = tc.image_analysis.load_images(root)
frame["image"] = tc.image_analysis.resize(frame["image"], 256, 256, 3, kind == "raw", resample)
frame.save(out)
if len(frame) != int(images):
    sys.exit(f"Turi converted only {len(frame)} of {images} images.")
