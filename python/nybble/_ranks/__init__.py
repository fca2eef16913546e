"""The processes that share a model: rank 0, which leads, and one more for each further device."""
