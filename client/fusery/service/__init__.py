"""The client's side of a service: its protocol, HTTP, and the cache of what it has sent."""
