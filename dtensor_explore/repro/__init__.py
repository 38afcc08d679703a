"""Code that checks one row with torch alone."""
