"""Comparing nested tensors as bytes, and saying where they differ."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

_LISTED = 8
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclasses.dataclass(frozen=True)
class Difference:
    """One value that differs. The fields after `text` are set when two tensors differ in their elements."""

    name: str
    text: str
    index: tuple[int, ...] | None = None
    count: int | None = None
    #: The largest distance, in representable values. Zeros of opposite sign are 0 apart. None if every
    #: difference involves a NaN.
    ulps: int | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"


class BitMismatch(AssertionError):
    """Two results are not the same bytes. `differences` has an entry for each value that differs."""

    def __init__(self, heading: str, differences: Sequence[Difference]) -> None:
        super().__init__(heading, tuple(differences))
        self.heading, self.differences = heading, tuple(differences)

    def __str__(self) -> str:
        lines = [str(difference) for difference in self.differences[:_LISTED]]
        if len(self.differences) > _LISTED:
            lines.append(f"and {len(self.differences) - _LISTED} more")
        return "\n  ".join([f"{self.heading}:", *lines])


def assert_same_bytes(actual: Any, expected: Any, *, name: str = "value") -> None:
    """Raise `BitMismatch` unless two values have the same structure, dtypes, shapes and bytes.

    They are tensors, arrays, numbers and strings, nested in lists, tuples, mappings and dataclasses. `-0.0`
    differs from `0.0`, and a NaN equals a NaN with the same payload. Devices and strides may differ.
    Two empty containers are a `ValueError`, since nothing was compared.
    """
    __tracebackhide__ = True
    found = differences(dict(leaves(actual, name)), dict(leaves(expected, name)))
    if found := found or differences(_empty_parts(actual, name), _empty_parts(expected, name)):
        raise BitMismatch("the actual bytes differ from the expected", found)
    if not any(leaves(actual, name)):
        raise ValueError(f"{name} is empty on both sides: nothing was compared.")


def leaves(value: Any, name: str, *, empty: bool = False) -> Iterator[tuple[str, Any]]:
    """What is nested in `value`, each with its path, such as `name[0]['logits']`.

    With `empty`, a container with nothing in it counts too.
    """
    if isinstance(value, Mapping):
        parts = [(f"{name}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"{name}[{position}]", item) for position, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(f"{name}.{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        yield name, value
        return
    if empty and not parts:
        yield name, {} if isinstance(value, Mapping) else []
    for path, item in parts:
        yield from leaves(item, path, empty=empty)


def _empty_parts(value: Any, name: str) -> dict[str, Any]:
    return {path: part for path, part in leaves(value, name, empty=True) if isinstance(part, list | dict)}


def differences(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[Difference]:
    """Compare two flat mappings of names to leaves."""
    found = [Difference(name, "is missing") for name in expected if name not in actual]
    for name, value in actual.items():
        if name not in expected:
            found.append(Difference(name, "was not expected"))
        elif difference := _compare(name, plain(value, name), plain(expected[name], name)):
            found.append(difference)
    return found


def plain(value: Any, name: str) -> Any:
    """A leaf as a dense tensor of this rank's elements, or as a value for which `==` is exact."""
    if isinstance(value, float | complex):
        value = numpy.asarray(value)
    if isinstance(value, numpy.ndarray | numpy.generic):
        return torch.from_numpy(numpy.array(value))
    if isinstance(value, torch.Tensor):
        value = value.detach()
        if hasattr(value, "to_local"):  # a DTensor
            value = value.to_local()
        if hasattr(value, "wait"):  # the result of a functional collective
            value = value.wait()
        if hasattr(value, "_quantizer"):  # Transformer Engine's data with its scales
            value = value.dequantize()
        return value.to_dense().resolve_conj().resolve_neg()
    if type(value).__eq__ is object.__eq__ and not isinstance(value, type(None) | torch.dtype | type):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which has no bytes to compare. Return its tensors."
        )
    return value


def _compare(name: str, actual: Any, expected: Any) -> Difference | None:
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        if type(actual) is type(expected) and actual == expected:
            return None
        return Difference(name, f"is {_describe(actual)}, not {_describe(expected)}")
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return Difference(name, f"is {_describe(actual)}, not {_describe(expected)}")
    if actual.is_complex():
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    if torch.equal(_bits(actual), _bits(expected).to(actual.device)):
        return None
    return _locate(name, actual.cpu(), expected.cpu())


def _describe(value: Any) -> str:
    return f"a {value.dtype} tensor of shape {list(value.shape)}" if torch.is_tensor(value) else repr(value)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def _locate(name: str, actual: torch.Tensor, expected: torch.Tensor) -> Difference:
    differs = _bits(actual) != _bits(expected)
    first = int(differs.flatten().to(torch.uint8).argmax())
    index = tuple(int(position) for position in numpy.unravel_index(first, actual.shape))
    count = int(differs.sum())
    ulps = _distance(*(_bits(tensor)[differs].view(actual.dtype) for tensor in (actual, expected)))
    if ulps is None:
        apart = "each with a NaN on one side or both"
    elif actual.is_floating_point():
        apart = f"by up to {ulps} ULP" if ulps else "in the sign of zero (0 ULP)"
    else:
        apart = f"by up to {ulps}"
    text = (
        f"{count} of {actual.numel()} elements differ, {apart}; "
        f"the first, at {list(index)}, is {_show(actual[index])}, not {_show(expected[index])}"
    )
    return Difference(name, text, index, count, ulps)


def _show(element: torch.Tensor) -> str:
    size = element.element_size()
    return f"{element.item()!r} (0x{int(_bits(element)) % 256**size:0{2 * size}x})"


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> int | None:
    numbers = ~(actual.double().isnan() | expected.double().isnan())
    if not numbers.any():
        return None
    a, b = (_ordinals(tensor)[numbers.numpy()] for tensor in (actual, expected))
    # As unsigned integers, the difference of two int64 values cannot overflow.
    return int((numpy.maximum(a, b).view(numpy.uint64) - numpy.minimum(a, b).view(numpy.uint64)).max())


def _ordinals(tensor: torch.Tensor) -> numpy.ndarray:
    """Each element's place among the values of its dtype."""
    if not tensor.is_floating_point():
        return tensor.to(torch.int64).numpy()
    bits = _bits(tensor).to(torch.int64)
    if not tensor.dtype.is_signed:
        return bits.numpy()
    magnitude = bits & (2 ** (8 * tensor.element_size() - 1) - 1)
    return torch.where(bits == magnitude, magnitude, -magnitude).numpy()
