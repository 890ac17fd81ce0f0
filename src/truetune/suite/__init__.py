"""`truetune suite`: a list of recipes, each rehearsed apart from the others."""
