"""Shortens the paths in stacks."""

import re

_LIBRARY_FOLDER = re.compile(r'[^"]*(-packages|/lib/python[\d.]+)/')


def shorten(text: str) -> str:
    """Leave out where a library is installed. The text is a path, or a line that has one in double quotes."""
    return _LIBRARY_FOLDER.sub("", text)
