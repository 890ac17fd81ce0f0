"""report.html: one file that needs no network and runs no script.

It is built from the run folder alone, without importing torch.
"""
