"""What a language model is trained on: tasks, their environments, and their rewards."""
