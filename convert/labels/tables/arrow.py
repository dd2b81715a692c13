"""Arrow's values and types as ours. pyarrow is imported only where it is used."""

import json
from functools import lru_cache
from typing import Any

from convert.cell_types import Unknown
from convert.fields import Boolean, Bytes, Float, Integer, List, Scalar, Struct


def arrow_values(array: Any) -> list[Any]:
    """Python's values. A time that it cannot hold, such as one in nanoseconds, becomes text."""
    try:
        return list(array.to_pylist())
    except (ValueError, OverflowError):
        return list(map(_arrow_value, array))


def _arrow_value(scalar: Any) -> Any:
    import pyarrow

    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if isinstance(scalar, pyarrow.StructScalar):
            return {key: _arrow_value(value) for key, value in scalar.items()}
        if isinstance(scalar, pyarrow.ListScalar):
            return arrow_values(scalar.values)
        return scalar.cast(pyarrow.string()).as_py()


def declared_types(schema: Any) -> dict[str, Scalar]:
    """Each column's, with the class names of Hugging Face's features. Raises ValueError."""
    try:
        features = _features((schema.metadata or {}).get(b"huggingface"))
        return {column.name: _type(column.type, features.get(column.name)) for column in schema}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ValueError("its Hugging Face metadata is damaged") from None


@lru_cache(maxsize=4)  # A dataset's shards then share their class names.
def _features(metadata: bytes | None) -> dict[str, Any]:
    def with_tuples(item: dict[str, Any]) -> dict[str, Any]:
        is_label = isinstance(item.get("names"), list)
        return item | {"names": tuple(map(str, item["names"]))} if is_label else item

    found = json.loads(metadata or b"{}", object_hook=with_tuples)
    return found.get("info", {}).get("features") or {}


def _type(kind: Any, feature: Any) -> Scalar:
    """A Sequence of objects is stored as an object of lists, so lists are passed over."""
    from pyarrow import types

    while isinstance(feature, list) or (feature and "feature" in feature and _is_wrapper(feature)):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    feature = feature or {}
    if types.is_struct(kind):
        return Struct(tuple((own.name, _type(own.type, feature.get(own.name))) for own in kind))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return List(_type(kind.value_type, feature))
    if types.is_integer(kind):
        return Integer(feature.get("names", ()))
    plain = {types.is_floating: Float(), types.is_boolean: Boolean(), types.is_binary: Bytes()}
    return next((field for test, field in plain.items() if test(kind)), Unknown())


def _is_wrapper(feature: dict[str, Any]) -> bool:
    """And not an object that has a member called feature."""
    return isinstance(feature.get("_type"), str) or len(feature) == 1
