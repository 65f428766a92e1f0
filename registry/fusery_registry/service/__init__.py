"""The answers to a client's calls, whether they come over HTTP or from this process."""
