"""Tiny drafters in every dialect, and what torch computes from the same weights."""
