"""What every program shares: the frame, the thread pool, and the way to and from Python."""
