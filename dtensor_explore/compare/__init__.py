"""The one comparison of a result with its reference, for arrays and for ranks' pieces."""
