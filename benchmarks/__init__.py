"""nybble's layers timed beside other libraries'. Run `python -m benchmarks.moe`, `.linear` or `.report`."""
