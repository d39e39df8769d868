"""Answers "why do I see nothing?" without importing an engine or touching a device."""
