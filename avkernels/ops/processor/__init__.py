"""AnyResProcessor: its settings, its families' planners, and the validation and upload of its images."""
