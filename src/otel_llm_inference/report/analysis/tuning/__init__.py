"""Advice that is tested by replaying a recording: which setting, what value, what it costs, and how much headroom."""
