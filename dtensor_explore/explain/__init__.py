"""A row in words and in small tables: why it holds or fails, and what DTensor does."""
