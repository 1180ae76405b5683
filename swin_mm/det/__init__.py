"""What mmdet lacks."""
