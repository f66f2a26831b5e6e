"""report.html: a single page about a run, which needs no other file and no network."""
