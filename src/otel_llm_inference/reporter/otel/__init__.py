"""How spans and metrics are kept, encoded and delivered."""
