"""Trains a small EAGLE-3 head, and measures how many of its drafts are accepted."""
