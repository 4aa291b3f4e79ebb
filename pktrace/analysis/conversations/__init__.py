"""Groups packets into conversations, and finds what went wrong in each."""
