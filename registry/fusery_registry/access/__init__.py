"""Who is asking, what they may do, and how much a service accepts."""
