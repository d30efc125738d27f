"""One job, or several side by side, as a self-contained HTML page."""
