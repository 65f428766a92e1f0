"""What has been compiled and tuned, and the keys under which it is filed."""
