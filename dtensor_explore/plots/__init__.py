"""Pictures. Only this part imports matplotlib, and only when something is drawn."""
