"""The entry points that vLLM and SGLang load in every process, whether or not nybble is wanted.

They are outside `nybble` because importing that loads the extension module. They only make the name known;
the plug-ins themselves are in `nybble._plugins`, which is imported once a user asks for them.
"""

NAME = "nybble"
