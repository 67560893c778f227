"""Rows that live in a remote store: fetch them without stalling training, and publish them."""
