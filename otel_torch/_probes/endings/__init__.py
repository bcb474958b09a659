"""How the process ends, and how the children of a launcher do."""
