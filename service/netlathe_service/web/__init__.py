"""The web application, which combines the API and the dashboard, and its HTTP server."""
