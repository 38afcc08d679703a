"""The table: its cases, queries, comparison and storage."""
