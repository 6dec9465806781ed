"""The dashboard's routes and forms. `rendering` has its templates and static assets."""
