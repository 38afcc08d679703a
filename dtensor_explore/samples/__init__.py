"""An op and its arguments, captured once into an immutable sample."""
