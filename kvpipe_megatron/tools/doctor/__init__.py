"""`kvpipe doctor`: a report on this machine, and a self-test of the gradients."""
