"""The one place that chooses between spans and metrics, and that knows whether a figure is exact.

Metrics count every request and step, but say little about each, and may be behind by one export. Spans say all about
one, but a sampler or a size cap may have left them out. No analysis and no output reads a metric: it asks here.
"""
