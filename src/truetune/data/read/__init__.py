"""From the files people have to records with known places."""
