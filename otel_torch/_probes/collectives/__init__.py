"""Collectives, as the hooks of their process groups see them."""
