"""What mmseg lacks."""
