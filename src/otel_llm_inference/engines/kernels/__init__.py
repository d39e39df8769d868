"""Kernel compilers that run while an engine serves. Each is hooked below its own cache, so a launch costs nothing."""
