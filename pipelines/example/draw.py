"""Draws the README's example: circles, squares and triangles, with their list."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES = {"circle": 60, "square": 4, "triangle": 3}


def main(folder: Path) -> None:
    chance, lines = random.Random(0), []
    for label, (shape, sides) in enumerate(SHAPES.items()):
        (folder / "images" / shape).mkdir(parents=True, exist_ok=True)
        for number in range(6):
            width, height = chance.randint(120, 200), chance.randint(100, 160)
            dark, light = (tuple(chance.randint(low, low + 100) for _ in "rgb") for low in (0, 155))
            image = Image.new("RGB", (width, height), dark)
            circle = width // 2, height // 2, chance.randint(25, 48)
            ImageDraw.Draw(image).regular_polygon(circle, sides, chance.randint(0, 90), light)
            image.save(folder / "images" / shape / f"{number}.jpg")
            lines.append(f"{shape}/{number}.jpg {label}\n")
    (folder / "train.txt").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(__file__).parent)
