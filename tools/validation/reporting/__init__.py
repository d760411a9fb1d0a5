"""Formats a validation's results as text, and as an HTML report with plots."""
