"""`nybble eval`: how accurate a model is."""
