"""Every access to a private torch name. Version differences end here."""
