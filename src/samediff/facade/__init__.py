"""`SameDiff`, the class that users hold. It delegates, and holds no algorithm."""
