"""Writing a trained model in the form that other software loads, and verifying it."""
