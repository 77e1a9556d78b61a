"""Render the HTML report of a run, and the summary that dataset cards show."""
