"""What every layer uses: the guard, patches, threads, private files, safe text and wording."""
