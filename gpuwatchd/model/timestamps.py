"""The types of stored Unix times that must move with the wall clock when it is stepped."""

from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from msgspec import Struct
from msgspec.structs import replace

# When something happened. A clock step leaves its age unchanged.
Timestamp = Annotated[float, "timestamp"]
# When something is to happen. A clock step leaves the remaining time unchanged.
Deadline = Annotated[float, "deadline"]


def shifted(value: Any, kind: Any, step: float, now: float) -> Any:
    """A copy of `value`, whose type is `kind`, with every Timestamp and Deadline in it moved by `step`."""
    if value is None:
        return None
    if kind == Deadline:
        return value + step
    if kind == Timestamp:
        # A time that an earlier boot stored under a correct clock must not end up in the future.
        return min(value + step, now)
    if isinstance(value, Struct):
        fields = get_type_hints(type(value), include_extras=True)
        moved = {
            name: shifted(getattr(value, name), fields[name], step, now) for name in value.__struct_fields__
        }
        return replace(value, **moved)
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and parts[1:] == (NoneType,):
        return shifted(value, parts[0], step, now)
    if origin is dict:
        return {key: shifted(each, parts[1], step, now) for key, each in value.items()}
    if origin in (tuple, list):
        kinds = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        return origin(shifted(each, part, step, now) for each, part in zip(value, kinds, strict=True))
    return value
