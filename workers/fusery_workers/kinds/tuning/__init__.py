"""The tuner's jobs: a search, and the candidates that it has compiled round by round."""
