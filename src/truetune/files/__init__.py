"""Writing files atomically, hashing them, and locating the cache."""
