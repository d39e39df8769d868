"""What runs inside an engine's process and knows no engine: patching, containment and recording."""
