"""Keeping many good nets: a front for several objectives, and an archive for kinds of behaviour."""
