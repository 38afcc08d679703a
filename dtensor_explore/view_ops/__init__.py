"""`views`: every small call of a view op, judged exactly and sorted into classes."""
