"""A job joins a task, a model and data into what the loop trains."""
