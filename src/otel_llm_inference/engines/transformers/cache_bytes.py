"""The size of a `generate()` cache, from its tensors' shapes. It has no blocks."""

from collections.abc import Iterator, Mapping
from typing import Any

_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params")
_BY_NAME = ("conv_states", "recurrent_states", "compressed_states")


def find(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in _ARGUMENT_NAMES if arguments.get(name) is not None), None)


def _layers(cache: Any) -> list[Any]:
    if hasattr(cache, "self_attention_cache"):
        return _layers(cache.self_attention_cache) + _layers(cache.cross_attention_cache)
    return list(getattr(cache, "layers", ()))


def _tensors(layers: list[Any]) -> Iterator[Any]:
    for parts in map(vars, layers):
        yield parts.get("keys")
        yield parts.get("values")
        for name in _BY_NAME:
            yield from parts[name].values() if isinstance(parts.get(name), dict) else ()


def measure(cache: Any, device_type: str) -> tuple[int, int | None] | None:
    """Bytes on the device, and on the host if any can be. A model that runs on the CPU has only a device."""
    layers = _layers(cache)
    if not layers or any(hasattr(layer, "_quantized_keys") for layer in layers):  # their shapes hide their size
        return None
    tensors = {id(each): each for each in _tensors(layers) if each is not None}.values()
    total = sum(each.nbytes for each in tensors)
    host = 0 if device_type == "cpu" else sum(each.nbytes for each in tensors if each.is_cpu)
    offloads = device_type != "cpu" and getattr(cache, "offloading", False)
    return total - host, host if host or offloads else None
