"""Saves a plain model as a quantised compressed-tensors checkpoint."""
