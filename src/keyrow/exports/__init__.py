"""Whole models for serving: write their versions to a folder, and serve the newest."""
