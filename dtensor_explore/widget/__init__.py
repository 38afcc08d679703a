"""The notebook widget. Only this part imports ipywidgets and anywidget."""
