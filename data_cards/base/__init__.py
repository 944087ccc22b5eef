"""What any part needs, and that knows nothing of datasets: errors, settings, the console, files and plug-ins."""
