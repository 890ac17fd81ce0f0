"""report.html: one file that needs no network and runs no script. Made from the run folder alone, without torch."""
