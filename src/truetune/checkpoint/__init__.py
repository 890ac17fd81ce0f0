"""What a run stores: its folder and its export."""
