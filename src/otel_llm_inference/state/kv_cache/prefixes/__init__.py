"""A model of the prefix cache, from digests of blocks: why tokens miss it, and what other sizes would hit."""
