"""Atomic writes, the cache, CSV output, and the stored schemas with their migrations."""
