"""The load generator behind `nybble bench serve`. It knows a server only through OpenAI's API."""
