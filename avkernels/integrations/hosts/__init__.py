"""The class names and attribute paths of each library. No module here imports its library."""
