"""Swin's sizes, and getting weights from a file or the hub into a backbone."""
