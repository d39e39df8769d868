"""Puts hooks on other people's functions without changing what they do. Knows neither OTel nor LLMs."""
