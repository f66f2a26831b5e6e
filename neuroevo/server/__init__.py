"""The HTTP server behind `neuroevo serve`. It needs the extra `serve`, and imports no torch."""
