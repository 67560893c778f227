"""Where rows live: the id index, row storage, and the tables built on them."""
