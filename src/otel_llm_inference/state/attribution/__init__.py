"""What each request's time went to, and who delayed it. docs/internals/attribution.md works one through."""
