"""What each attention library launches."""
