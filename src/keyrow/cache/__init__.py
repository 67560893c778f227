"""Rows in memory that fill themselves from a store."""
