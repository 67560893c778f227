"""Rows by id in memory: the index, the columns, and the policies that remove rows."""
