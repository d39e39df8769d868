"""Renders the analysis for a terminal, as a page, and as JSON, CSV or a Perfetto trace."""
