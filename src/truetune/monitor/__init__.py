"""Monitoring of a run: terminal output, metrics, trackers, the HTML report and the watchdog."""
