"""What every other package needs: errors, seeds, files, checkpoints, progress bars and ranks."""
