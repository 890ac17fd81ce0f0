"""The mesh, sharding, and the engine that runs a step on it."""
