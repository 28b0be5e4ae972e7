"""The search over stage boundaries and shared layers."""
