"""The input dump's format, writer and reader. Knows no engine, and needs only the standard library."""
