"""What was released keeps working: the API that its manual shows, and the files that it wrote."""
