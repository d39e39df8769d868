"""Replays an input dump. The one package that imports an engine, and only in a child process."""
