"""What was released keeps working: its API, and the files that it wrote."""
