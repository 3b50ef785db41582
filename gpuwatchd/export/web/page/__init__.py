"""The status page: `document` renders the Jinja2 templates, and `view` prepares what they show."""
