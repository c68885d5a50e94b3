"""Figures and pages of finished results. matplotlib and Jinja are imported on first use."""
