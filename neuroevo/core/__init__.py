"""What every other package needs: errors, seeds, files, progress and ranks."""
