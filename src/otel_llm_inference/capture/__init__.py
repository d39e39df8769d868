"""What adapters call to record an engine's work. Probes know no engine: they make facts and log lines."""
