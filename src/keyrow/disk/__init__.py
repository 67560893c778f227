"""Files that no crash leaves half written, and whose damage is noticed."""
