"""What a run says about itself: metrics, FLOPs and terminal output."""
