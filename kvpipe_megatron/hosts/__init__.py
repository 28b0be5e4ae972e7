"""Integration with the hosts. patches.yaml lists every patch."""
