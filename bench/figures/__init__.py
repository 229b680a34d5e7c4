"""What report.py makes of saved results."""
