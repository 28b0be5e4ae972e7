"""Readers of other tools' files and flags. They do not import torch."""
