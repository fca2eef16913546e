"""Text to token ids and back. Everything between the two belongs to the C++ engine."""
