"""The client's side of the tuner: `Client.tune` runs `session.tune`."""
