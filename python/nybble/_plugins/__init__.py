"""Runs vLLM's and SGLang's FP4 layers in `nybble.torch`. The entry points are in `nybble_plugins`.

An engine gives each layer a "method", which makes its parameters, prepares them once they are loaded, and
runs the layer. The engine's own config still reads the checkpoint's settings and picks a method for each
layer. Where it picks an FP4 one, nybble's takes its place.
"""
