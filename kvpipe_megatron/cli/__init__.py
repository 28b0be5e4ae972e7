"""The `kvpipe` commands."""
