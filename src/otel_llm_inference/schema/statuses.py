"""The values of `error.type` that are HTTP statuses."""

_OVERLOADED = "408", "429"


UNAUTHORISED = frozenset({401, 403, 407})


def is_clients_fault(error_type: str) -> bool:
    return error_type.isdecimal() and error_type.startswith("4") and error_type not in _OVERLOADED
