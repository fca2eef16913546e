"""FP4 mixture-of-experts inference on NVIDIA GPUs and the CPU."""

from nybble._completion import Completion, TokenLogprobs
from nybble._core import Error
from nybble._llm import LLM
from nybble._plan import plan

__version__ = "0.1.0"
__all__ = ["LLM", "Completion", "Error", "TokenLogprobs", "__version__", "plan"]

# Tracebacks and pickles should carry the public names.
LLM.__module__ = Error.__module__ = plan.__module__ = __name__
Completion.__module__ = TokenLogprobs.__module__ = __name__
