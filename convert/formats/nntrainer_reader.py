"""The samples of an NNTrainer file, turned back into the pixels and labels that they came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convert.formats.base import Image, Labels, target
from convert.formats.manifest import Manifest
from convert.formats.nntrainer import NNTrainerReader


class NNTrainerPart:
    def __init__(self, file: Path, content: Manifest) -> None:
        self._reader = NNTrainerReader(file, content["sample"])
        self._several = "label_values" in content
        self.classes: Sequence[str] | None = content.get("classes")

    def __len__(self) -> int:
        return len(self._reader)

    def prepare(self) -> None:
        """A sample's place follows from its number."""

    def labels(self, index: int) -> Labels:
        return self._labels(self._reader.sample(index)[1])

    def image(self, index: int) -> Image:
        return self.sample(index)[0]

    def sample(self, index: int) -> tuple[Image, Any]:
        inputs, vectors = self._reader.sample(index)
        return Image(None, self._reader.pixels(inputs)[:, :, ::-1]), target(self._labels(vectors))

    def release(self) -> None:
        """The reader holds nothing open."""

    close = release

    def _labels(self, vectors: list[Any]) -> Labels:
        values = self._reader.labels(vectors)
        if self._several or not values:
            return Labels(b"", values=tuple(map(float, values)))
        label, classes = int(values[0]), self.classes or ()
        return Labels(b"", label, classes[label] if 0 <= label < len(classes) else None)
