"""Reading texts and pairs of texts, from files and from Python objects."""
