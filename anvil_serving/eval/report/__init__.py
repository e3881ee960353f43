"""A comparison as HTML, Markdown or CSV."""
