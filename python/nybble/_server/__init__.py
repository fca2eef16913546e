"""The HTTP server of `nybble serve`.

A request passes the `gate`, is read by `bodies`, and is turned into prompts by its route's module:
`completions`, `chat`, `responses` or `generate`. Each sequence that it asks for is a `Choice`. The
`Dispatcher` hands these to the engine and feeds them its outputs, and `replies` sends what they gather,
through the route's `Writer`.
"""
