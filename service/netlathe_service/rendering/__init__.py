"""HTML rendering for the dashboard and for report.html: templates, plots and static assets."""
