"""Steps that took longer than their work explains, and the cause of each such stretch."""
