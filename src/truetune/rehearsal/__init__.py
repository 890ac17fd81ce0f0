"""`truetune rehearse`: trains a few steps of a real recipe and runs every check, before a long job is paid for."""
