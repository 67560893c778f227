"""Where rows live outside the process: Redis and SQLite, and publishing to them."""
