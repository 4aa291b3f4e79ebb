"""The filter languages, from text to a tree."""
