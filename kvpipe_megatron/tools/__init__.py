"""The applications behind `kvpipe train`, `doctor` and `profile`."""
