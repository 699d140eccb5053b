"""What any part may need of its process: folders, threads, progress bars, extras."""
