"""Machine code that exists: building and caching it, calling it, and sharing calls among threads."""
