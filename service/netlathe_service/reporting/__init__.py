"""Results in the forms that users download: report.html, a directory or a CSV summary."""
