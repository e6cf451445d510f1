"""Finished runs set beside each other, and views of a model for notebooks and the chat page."""
