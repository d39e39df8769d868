"""The engines on this host as they are now, from their journals."""
