"""The client's side of a service: its calls, HTTP, and the cache of what it has sent."""
