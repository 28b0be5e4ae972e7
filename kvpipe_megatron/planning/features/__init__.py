"""The host settings that restrict a plan."""
